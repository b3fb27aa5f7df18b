// What the CPU library says about itself.
#include "api.h"

int cp_interface_version() { return cp::kInterfaceVersion; }

const char* cp_why_not() { return nullptr; }
