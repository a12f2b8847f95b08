find_sources(.)
add_library(trainer_report STATIC ${sources})
target_link_libraries(trainer_report PUBLIC trainer_base)
