/* Marks what the shared library exports. Everything else is hidden. */
#pragma once

#define SEQFUSE_API __attribute__((visibility("default")))
