/* Stands in for libnvidia-ml.so.1 under the real pynvml.
 *
 * Each answer is read afresh from $NVML_STAND_IN/<gpu index>.<field>, or from
 * $NVML_STAND_IN/driver.<field>. A file holds a value, "error N" or "hang". A field that has
 * no file is not supported. -DOLD_DRIVER leaves out the newer name of the reasons call, events
 * and GPM.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TIMEOUT = 10, LOST = 15 };
#define DRIVER NULL

static int text(void *gpu, const char *field, char *out, unsigned size) {
  char path[4096], owner[32] = "driver";
  if (gpu) snprintf(owner, sizeof owner, "%d", (int)((intptr_t)gpu - 1));
  snprintf(path, sizeof path, "%s/%s.lost", getenv("NVML_STAND_IN"), owner);
  if (access(path, F_OK) == 0) return LOST;
  snprintf(path, sizeof path, "%s/%s.%s", getenv("NVML_STAND_IN"), owner, field);
  for (;;) {
    FILE *file = fopen(path, "r");
    if (!file) return NOT_SUPPORTED;
    out[fread(out, 1, size - 1, file)] = 0;
    fclose(file);
    if (strcmp(out, "hang")) return strncmp(out, "error ", 6) ? SUCCESS : atoi(out + 6);
    usleep(50000);
  }
}

#define NUMBER(type, gpu, field)                         \
  {                                                      \
    char value[64];                                      \
    int status = text(gpu, field, value, sizeof value);  \
    if (!status) *out = (type)strtoull(value, NULL, 0);  \
    return status;                                       \
  }
#define FIELD(name, type, field) int nvmlDeviceGet##name(void *gpu, type *out) NUMBER(type, gpu, field)
#define FIELD_OF(name, field) \
  int nvmlDeviceGet##name(void *gpu, int which, unsigned *out) NUMBER(unsigned, gpu, field)

int nvmlInitWithFlags(unsigned flags) {
  char value[64];
  return text(DRIVER, "init", value, sizeof value);
}
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int status) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(DRIVER, "version", out, size); }
int nvmlDeviceGetCount_v2(unsigned *out) NUMBER(unsigned, DRIVER, "count")

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **gpu) {
  char uuid[96];
  *gpu = (void *)(intptr_t)(index + 1);
  int status = text(*gpu, "uuid", uuid, sizeof uuid);
  return status == NOT_SUPPORTED ? INVALID_ARGUMENT : status;
}

/* A MIG slice has its parent's handle. */
int nvmlDeviceGetHandleByUUID(const char *wanted, void **gpu) {
  char uuid[96];
  for (unsigned index = 0; nvmlDeviceGetHandleByIndex_v2(index, gpu) == SUCCESS; index++) {
    if (!text(*gpu, "uuid", uuid, sizeof uuid) && !strcmp(uuid, wanted)) return SUCCESS;
    if (!text(*gpu, "slice", uuid, sizeof uuid) && !strcmp(uuid, wanted)) return SUCCESS;
  }
  return NOT_FOUND;
}
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(void *slice, void **gpu) {
  *gpu = slice;
  return SUCCESS;
}
int nvmlDeviceGetMigMode(void *gpu, unsigned *out, unsigned *pending) NUMBER(unsigned, gpu, "mig")

int nvmlDeviceGetUUID(void *gpu, char *out, unsigned size) { return text(gpu, "uuid", out, size); }
int nvmlDeviceGetName(void *gpu, char *out, unsigned size) { return text(gpu, "name", out, size); }
FIELD_OF(ClockInfo, "clock_mhz")
FIELD_OF(MaxClockInfo, "max_clock_mhz")
FIELD_OF(Temperature, "celsius")
FIELD(PowerUsage, unsigned, "milliwatts")
FIELD(EnforcedPowerLimit, unsigned, "limit_milliwatts")
FIELD(PowerManagementDefaultLimit, unsigned, "default_limit_milliwatts")
FIELD(TotalEnergyConsumption, unsigned long long, "millijoules")
FIELD(CurrentClocksThrottleReasons, unsigned long long, "reasons")
#ifndef OLD_DRIVER
FIELD(CurrentClocksEventReasons, unsigned long long, "reasons")
#endif
FIELD(CurrPcieLinkWidth, unsigned, "lanes")
FIELD(MaxPcieLinkWidth, unsigned, "max_lanes")

static int number(void *gpu, const char *field, unsigned long long *out)
    NUMBER(unsigned long long, gpu, field)

int nvmlDeviceGetMemoryInfo(void *gpu, unsigned long long out[3]) {
  int status = number(gpu, "total_bytes", &out[0]);
  return status ? status : number(gpu, "used_bytes", &out[2]);
}

int nvmlDeviceGetUtilizationRates(void *gpu, unsigned out[2]) {
  unsigned long long busy = 0, memory_busy = 0;
  int status = number(gpu, "busy", &busy);
  out[0] = busy;
  if (!status) status = number(gpu, "memory_busy", &memory_busy);
  out[1] = memory_busy;
  return status;
}

/* Field ID of link LINK is read from "field<ID>_<LINK>". Other fields have link 0. */
struct field { uint32_t id, link; int64_t time, latency; unsigned type, status; unsigned long long value; };
int nvmlDeviceGetFieldValues(void *gpu, int count, struct field *fields) {
  for (struct field *each = fields; each < fields + count; each++) {
    char name[64];
    snprintf(name, sizeof name, "field%u_%u", each->id, each->link);
    each->type = 3;
    each->status = number(gpu, name, &each->value);
  }
  return SUCCESS;
}

#ifndef OLD_DRIVER
/* "xids" lists a GPU's Xids so far. An event set is given those that come after it registers. */
struct events { void *gpu; int taken; };
struct event { void *gpu; unsigned long long type, xid; };

static int xid_at(void *gpu, int index) {
  char list[1024], *rest = list;
  int xid = 0;
  if (text(gpu, "xids", list, sizeof list)) return 0;
  while (index-- >= 0) xid = strtol(rest, &rest, 10);
  return xid;
}
int nvmlEventSetCreate(struct events **set) { return !(*set = calloc(1, sizeof **set)); }
int nvmlDeviceRegisterEvents(void *gpu, unsigned long long types, struct events *set) {
  for (set->gpu = gpu; xid_at(gpu, set->taken);) set->taken++;
  return types == 8 ? SUCCESS : NOT_SUPPORTED;
}
int nvmlEventSetWait_v2(struct events *set, struct event *out, unsigned milliseconds) {
  *out = (struct event){set->gpu, 8, xid_at(set->gpu, set->taken)};
  set->taken += out->xid != 0;
  return out->xid ? SUCCESS : TIMEOUT;
}

/* GPM. "gpm" is 1 on a GPU that has it, and "gpm<ID>" is a metric's value, which may be "nan".
 * The structures are those of nvml.h. */
struct gpm_support { unsigned version, is_supported; };
struct gpm_sample { void *gpu; double time; };
struct gpm_metric { unsigned id, status; double value; char *short_name, *long_name, *unit; };
struct gpm_request { unsigned version, count; struct gpm_sample *older, *newer; struct gpm_metric metrics[]; };
enum { VERSION_MISMATCH = 25 };

int nvmlGpmQueryDeviceSupport(void *gpu, struct gpm_support *support) {
  unsigned *out = &support->is_supported;
  if (support->version != 1) return VERSION_MISMATCH;
  NUMBER(unsigned, gpu, "gpm")
}
int nvmlGpmSampleAlloc(struct gpm_sample **sample) { return !(*sample = calloc(1, sizeof **sample)); }
int nvmlGpmSampleFree(struct gpm_sample *sample) { return free(sample), SUCCESS; }
int nvmlGpmSampleGet(void *gpu, struct gpm_sample *sample) {
  unsigned long long is_supported = 0;
  struct timespec now;
  int status = number(gpu, "gpm", &is_supported);
  if (status || !is_supported) return status ? status : NOT_SUPPORTED;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *sample = (struct gpm_sample){gpu, now.tv_sec + now.tv_nsec / 1e9};
  return SUCCESS;
}
int nvmlGpmMetricsGet(struct gpm_request *request) {
  if (request->version != 1) return VERSION_MISMATCH;
  if (!request->older->gpu || request->newer->time - request->older->time <= 0.1) return INVALID_ARGUMENT;
  for (struct gpm_metric *each = request->metrics; each < request->metrics + request->count; each++) {
    char name[32], value[64];
    snprintf(name, sizeof name, "gpm%u", each->id);
    each->status = text(request->newer->gpu, name, value, sizeof value);
    if (!each->status) each->value = strtod(value, NULL);
  }
  return SUCCESS;
}
#endif
