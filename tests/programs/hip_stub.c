/* As much of HIP as RCCL needs to get through its bootstrap without a GPU. It is preloaded. */

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define SUCCEEDS(name) \
    int name() { return 0; }

SUCCEEDS(hipDeviceGetAttribute)
SUCCEEDS(hipEventCreate)
SUCCEEDS(hipEventCreateWithFlags)
SUCCEEDS(hipFree)
SUCCEEDS(hipFuncGetAttributes)
SUCCEEDS(hipFuncSetAttribute)
SUCCEEDS(hipGetDeviceProperties)
SUCCEEDS(hipSetDevice)
SUCCEEDS(hipStreamCreateWithFlags)
SUCCEEDS(hipThreadExchangeStreamCaptureMode)

int hipGetDevice(int *device) { return *device = 0; }

int hipDeviceGetPCIBusId(char *text, int size) { return snprintf(text, size, "0000:01:00.0") < 0; }

int hipHostMalloc(void **memory, size_t size) { return !(*memory = calloc(1, size)); }
