// Finds all the options that some code declares, and writes them as a JSON Schema for editors.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/options.h"

namespace trainer {

// Which options are declared depends on the config, so many are read: `starts`, and all that follow from those by
// choosing each `type`, turning each section on and giving each list an entry. None needs to be valid.
class OptionSurvey {
 public:
  OptionSurvey(const std::function<void(ConfigReader&)>& read, const std::vector<std::string>& starts);

  // Repeats included, in the order in which they were met.
  std::vector<Declaration> declarations() const;
  // Draft 7. Each key is checked by itself and against its section's `type`; rules across keys are the reader's alone.
  Json schema() const;

 private:
  // What one reading declared in one section.
  struct SurveyedSection {
    std::string section;  // its pointer
    std::string type;     // as given, or empty
    std::vector<Declaration> declarations = {};
  };

  void record(const Json& config, const std::vector<Declaration>& declarations);
  Json describe_key(const Declaration& declaration) const;
  Json describe_section(const std::string& section) const;
  Json describe_type(const std::string& section, const std::string& type) const;

  std::vector<SurveyedSection> sections_;
};

}  // namespace trainer
