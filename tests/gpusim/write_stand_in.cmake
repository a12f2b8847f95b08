# Writes OUTPUT, the source of the library that takes the place of REAL. The simulator itself defines the functions that
# it implements; this defines all the others, so that a program still loads and a call to one is reported by name.
function(exported_functions library result)
  execute_process(COMMAND ${NM} --dynamic --defined-only ${library} OUTPUT_VARIABLE table COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL " [TW] _*p?(cuda|cublas|nccl)[A-Za-z0-9_]*" names "${table}")
  list(TRANSFORM names REPLACE "^ . " "")
  list(REMOVE_DUPLICATES names)
  set(${result} ${names} PARENT_SCOPE)
endfunction()

exported_functions(${REAL} missing)
exported_functions(${SIMULATOR} implemented)
list(REMOVE_ITEM missing ${implemented})
list(TRANSFORM missing REPLACE "(.+)" "void \\1() { gpusim_missing_function(\"\\1\")@ }\n")
string(JOIN "" definitions ${missing})
string(REPLACE "@" ";" definitions "${definitions}")
file(WRITE ${OUTPUT} "extern \"C\" {\nvoid gpusim_missing_function(const char*);\n${definitions}}\n")
