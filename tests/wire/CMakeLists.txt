tensorops_test(wire_test SOURCES codec_test.cc LIBRARIES tensorops_wire)
