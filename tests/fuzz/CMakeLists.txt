tensorops_fuzzer(request_fuzzer
  SOURCES request_fuzzer.cc LIBRARIES tensorops_services SEEDS seeds/request)
tensorops_fuzzer(record_fuzzer
  SOURCES record_fuzzer.cc LIBRARIES tensorops_disk SEEDS seeds/record)
