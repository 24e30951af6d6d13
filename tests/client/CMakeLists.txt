tensorops_test(client_test
  SOURCES fake_server.cc transport_test.cc
  LIBRARIES tensorops_client tensorops_grpc_bridge)
