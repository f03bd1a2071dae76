/* For a build as on a server that has no compression libraries. */
#include "postgres.h"

#undef USE_LZ4
#undef USE_ZSTD
