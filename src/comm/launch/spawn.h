// The built-in launcher, --nproc.
#pragma once

namespace trainer {

// Runs this program `count` times with the arguments `argv`, as the ranks of one job on loopback, and returns the
// job's exit status: that of the ranks, or 1 if a signal killed one.
//
// The stop signals are passed on to the ranks, also those that are pending on entry. The ranks start with
// these signals blocked, and must unblock them once they have handlers. Call this before any thread is started.
int spawn_ranks(int count, char** argv);

}  // namespace trainer
