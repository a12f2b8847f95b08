// A signal that asks the process to stop is only noted. Whoever can stop well looks for it.
#pragma once

namespace trainer {

// Keeps SIGTERM, SIGINT and SIGUSR1 pending, until it is known whether this process trains or starts others that do.
void hold_stop_signals();
// From here on those signals are only noted, and SIGBUS ends the process with a message. Call it before any
// thread is started.
void catch_stop_signals();
// The first that came, or 0.
int stop_signal();

}  // namespace trainer
