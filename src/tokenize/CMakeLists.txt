pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)

add_library(trainer_tokenize STATIC
  added_tokens.cpp bpe.cpp characters.cpp chat.cpp chat_format.cpp definition.cpp encoder.cpp jinja_outline.cpp
  merges.cpp normal_form.cpp normalizer.cpp pattern.cpp post_processor.cpp pre_tokenizer.cpp utf8.cpp vocabulary.cpp)
target_link_libraries(trainer_tokenize PUBLIC trainer_base PRIVATE PkgConfig::pcre2 PkgConfig::utf8proc)
