"""What a whole verl job needs to run on a CPU. The trainer and the FSDP2 workers are verl's."""
