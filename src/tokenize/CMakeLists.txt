pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)

find_sources(.)
add_library(trainer_tokenize STATIC ${sources})
target_link_libraries(trainer_tokenize PUBLIC trainer_base PRIVATE PkgConfig::pcre2 PkgConfig::utf8proc)
