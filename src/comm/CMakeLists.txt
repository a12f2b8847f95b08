add_library(trainer_comm INTERFACE)
