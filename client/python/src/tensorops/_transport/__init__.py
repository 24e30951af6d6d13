"""How calls reach a server: by the C++ client where the wheel has it, and else by grpcio."""
