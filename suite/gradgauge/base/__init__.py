"""What both the checker and the compiler stand on."""
