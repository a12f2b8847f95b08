#include "data/formats/text_decoder.h"

#include <iconv.h>

#include <cerrno>

#include "base/error.h"

namespace trainer {

TextDecoder::TextDecoder(const std::string& encoding) {
  // Latin-1 has a character for every byte.
  iconv_t opened =
      encoding == kRawEncoding ? ::iconv_open("LATIN1", "LATIN1") : ::iconv_open("UTF-8", encoding.c_str());
  if (opened == reinterpret_cast<iconv_t>(-1)) {
    throw InputError("there is no encoding \"{}\"; `iconv -l` lists them", encoding);
  }
  converter_ = {opened, ::iconv_close};
}

bool TextDecoder::decode(std::string_view bytes, std::string& text) {
  held_ += bytes;
  char* from = held_.data();
  size_t left = held_.size();
  int error = 0;
  do {
    size_t room = left + 16;
    text.resize(text.size() + room);
    char* to = text.data() + text.size() - room;
    error = ::iconv(converter_.get(), &from, &left, &to, &room) == static_cast<size_t>(-1) ? errno : 0;
    text.resize(text.size() - room);
  } while (error == E2BIG);
  held_.erase(0, held_.size() - left);
  return error != EILSEQ;
}

}  // namespace trainer
