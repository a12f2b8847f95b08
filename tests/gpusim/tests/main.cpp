#include "harness.h"

int main() { return gpusim::run_tests(); }
