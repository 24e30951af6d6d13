tensorops_test(pipeline_test
  SOURCES inference_test.cc pipeline_test.cc pooling_test.cc
  LIBRARIES tensorops_services hwy::hwy)
