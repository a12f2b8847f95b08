find_package(CLI11 REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

# A folder is one library, and links only the folders below it.
function(add_layer name)
  cmake_parse_arguments(LAYER "" "" "SOURCES;USES" ${ARGN})
  list(TRANSFORM LAYER_SOURCES REPLACE "(.+)" "${name}/\\1.cpp")
  add_library(trainer_${name} STATIC ${LAYER_SOURCES})
  target_link_libraries(trainer_${name} PUBLIC ${LAYER_USES})
endfunction()

add_layer(base SOURCES files hash json length options progress signals text
  USES trainer_settings nlohmann_json::nlohmann_json PkgConfig::xxhash)
add_subdirectory(comm)
add_subdirectory(tokenize)
add_subdirectory(storage)
add_layer(metrics SOURCES history log spans statistics table USES trainer_base)
add_layer(data
  SOURCES bin corpus dataset formats id_array input listing loader mds_rows mixture npy options order record samples
          text_reader token_cache token_file tokenizer tokenizer_files
  USES trainer_storage trainer_tokenize)
add_layer(model SOURCES architecture hf_config layout options parameters replica safetensors transformer weight_files
  USES trainer_base OpenMP::OpenMP_CXX)
add_layer(optim SOURCES gradients methods optimizer schedule shards state USES trainer_model)
add_layer(train
  SOURCES algorithms checkpoint_files checkpoint_writer collector config description engine evaluation feed fitting loop rank
          recipe resume stopping timeline
  USES trainer_optim trainer_data trainer_metrics trainer_comm trainer_kernels)

add_executable(trainer cli/arguments.cpp cli/eval.cpp cli/main.cpp cli/plan.cpp cli/prepare.cpp cli/train.cpp)
target_link_libraries(trainer PRIVATE trainer_train CLI11::CLI11)
set_source_files_properties(cli/arguments.cpp PROPERTIES COMPILE_DEFINITIONS TRAINER_VERSION="${PROJECT_VERSION}")
set_target_properties(trainer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
