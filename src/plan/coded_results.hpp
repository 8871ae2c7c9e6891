// Whether a plan may ask norms and attention for the forms of Backend::coded_results().
#pragma once
#include "plan/frozen_draft.hpp"

namespace torshq::detail {

// Generated C has only the plain forms.
inline bool takes_coded_results(const Backend& backend) { return backend.coded_results() && !traces_for_c(); }

}  // namespace torshq::detail
