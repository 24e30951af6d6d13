# One server, with its maps on a persistent volume. Create that once, with
#   kubectl apply -f volume.yaml
# It is not listed here, so that `kubectl delete -k` leaves the maps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - path: deployment.yaml
