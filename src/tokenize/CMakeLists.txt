pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)

add_layer(tokenize trainer_base)
target_link_libraries(trainer_tokenize PRIVATE PkgConfig::pcre2)
