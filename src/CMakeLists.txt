add_subdirectory(comm)
