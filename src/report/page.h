#pragma once

#include <string>
#include <vector>

#include "report/run_summary.h"

namespace trainer {

// One HTML file that needs nothing else: the runs as JSON, and the style and scripts of report/page/ that draw them.
std::string report_page(const std::vector<RunSummary>& runs);

}  // namespace trainer
