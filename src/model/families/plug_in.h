// All that the file of a family needs. Its struct has the members of Family, as static ones. See docs/extending.md.
#pragma once

#include "model/families/families.h"
#include "model/families/hf_config.h"

namespace trainer {

template <class T>
Family family() {
  return {T::kClassName, T::kIsRotary, T::kIsTiedByDefault, requires {T::kHasExperts;
}
, T::read, T::write
};  // namespace trainer
}

}  // namespace trainer
