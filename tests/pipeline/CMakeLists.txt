tensorops_test(pipeline_test
  SOURCES inference_test.cc pipeline_test.cc pooling_test.cc
  LIBRARIES tensorops_cuda tensorops_emulated_device tensorops_services hwy::hwy)
