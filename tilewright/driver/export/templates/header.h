/* $MARK
 *
 * A compiled model, for C99 and C++11. Link $NAME.o with -lm -lpthread, and ship $NAME.weights beside the program.
 *
$SUMMARY
 */
#ifndef ${MACRO}_H
#define ${MACRO}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* All exported models share these types. */
#ifndef TILEWRIGHT_TYPES
#define TILEWRIGHT_TYPES

typedef enum tw_status {
$STATUSES
} tw_status;

/* An input or an output. Its elements lie in row-major order, without gaps. */
typedef struct tw_port {
    const char *name;  /* As in the source model, in UTF-8. */
    const char *dtype; /* As NumPy spells it, such as "float32". A "bool" is a byte that is 0 or 1. */
    int64_t rank;
    const int64_t *shape;
    int64_t bytes;
    int64_t element_bytes;
} tw_port;

#endif

#define ${MACRO}_INPUTS $INPUTS
#define ${MACRO}_OUTPUTS $OUTPUTS

/* The memory and the threads of one call at a time. Calls that overlap need a context each, and those share the
 * weights. A context also works in a forked child, unless it was running at the time of the fork. */
typedef struct ${NAME}_context ${NAME}_context;

/* Checks the CPU, maps and checks the weights, and starts the threads. For 0 `threads` there is one for each core
 * that the affinity mask and the container's quota allow. After a failure `*context` is null. */
tw_status ${NAME}_create(const char *weights_path, int threads, ${NAME}_context **context);

/* Runs the model once. There is a pointer for each input and each output, to as many bytes as its port says, aligned
 * for its element. Inputs are only read. After a failure the outputs mean nothing, and the context can still be used. */
tw_status ${NAME}_run(${NAME}_context *context, const void *const *inputs, void *const *outputs);

/* Ends the threads, and frees the memory. Null is allowed. */
void ${NAME}_destroy(${NAME}_context *context);

/* These return null past the last port. What they and the functions below return is never freed. */
const tw_port *${NAME}_input(int index);
const tw_port *${NAME}_output(int index);

/* What a status means, in English. */
const char *${NAME}_message(tw_status status);

/* If the last run gave TW_INDEX_OUT_OF_RANGE, a message that names the model's nodes. Otherwise null. */
const char *${NAME}_failed_step(const ${NAME}_context *context);

/* The name of the CPU variant that runs on this machine, or null if none can. */
const char *${NAME}_cpu(void);

#ifdef __cplusplus
}

/* A context that destroys itself. It throws nothing: test `status()` after constructing it. */
class $NAME {
  public:
    explicit $NAME(const char *weights_path, int threads = 0)
        : context_(nullptr), status_(${NAME}_create(weights_path, threads, &context_)) {}
    $NAME(const $NAME &) = delete;
    $NAME &operator=(const $NAME &) = delete;
    ~$NAME() { ${NAME}_destroy(context_); }

    tw_status run(const void *const *inputs, void *const *outputs) {
        return context_ ? status_ = ${NAME}_run(context_, inputs, outputs) : status_;
    }

    /* Of the construction, or of the last run. */
    tw_status status() const { return status_; }

    const char *message() const {
        const char *step = ${NAME}_failed_step(context_);
        return step ? step : ${NAME}_message(status_);
    }

  private:
    ${NAME}_context *context_;
    tw_status status_;
};
#endif

#endif
