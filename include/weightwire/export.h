#pragma once

// Marks what the shared library exports. Everything else is hidden.
#define WEIGHTWIRE_API __attribute__((visibility("default")))
