// Runs networks on whichever back end is linked.
#pragma once

#include "backend.h"

namespace mno {

// Schedules the networks, runs them and adds up the workers' parts.
void run_networks(const std::vector<Network>& networks, Context& context);

}  // namespace mno
