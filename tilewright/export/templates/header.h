/* $MARK
 *
 * A compiled model, for C99 and C++11. Link $NAME.o with $LIBRARIES, and ship $NAME.weights beside the program.
 *
$SUMMARY
 *
 * The SHA-256 of the files that go with this header:
$CHECKSUMS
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
//if sized

#ifndef TILEWRIGHT_DIMENSION
#define TILEWRIGHT_DIMENSION

/* A dynamic dimension and its range, both ends included. */
typedef struct tw_dimension {
    const char *name; /* In UTF-8. */
    int64_t least, most;
} tw_dimension;

#endif
//end

#define ${MACRO}_INPUTS $INPUTS
#define ${MACRO}_OUTPUTS $OUTPUTS
//if sized
#define ${MACRO}_DIMENSIONS $DIMENSIONS
//end

/* The memory and the threads of one call at a time. Calls that overlap need a context each, and those share the
 * weights. A context also works in a forked child, unless it was running at the time of the fork. */
typedef struct ${NAME}_context ${NAME}_context;

/* Checks the CPU, maps and checks the weights, and starts the threads. For 0 `threads` there is one for each core
 * that the affinity mask and the container's quota allow. After a failure `*context` is null. */
tw_status ${NAME}_create(const char *weights_path, int threads, ${NAME}_context **context);

/* Runs the model once. There is a pointer for each input and each output, to as many bytes as its port says, aligned
 * for its element. Inputs are only read. After a failure the outputs mean nothing, and the context can still be used.
 * But TW_WRONG_WEIGHTS means that somebody has written into the file of weights, and every further run gives it too. */
tw_status ${NAME}_run(${NAME}_context *context, const void *const *inputs, void *const *outputs);

/* Ends the threads, and frees the memory. Null is allowed. */
void ${NAME}_destroy(${NAME}_context *context);

/* These return null past the last port. What they and the functions below return is never freed. */
const tw_port *${NAME}_input(int index);
const tw_port *${NAME}_output(int index);

/* What a status means, in English. */
const char *${NAME}_message(tw_status status);

/* If the last run gave TW_INDEX_OUT_OF_RANGE, which a failed assertion or a division by zero also does, a message
   that says what failed and names the model's nodes. For TW_DEVICE_FAILED, the driver's. Otherwise null. */
const char *${NAME}_failed_step(const ${NAME}_context *context);

/* The name of the CPU variant that runs on this machine, or null if none can. */
const char *${NAME}_cpu(void);
//if simulated

/* The NPU's cycles for the last run, with those of the steps on the CPU. With the driver that ships they are simulated. */
int64_t ${NAME}_cycles(const ${NAME}_context *context);
//end
//if npu

#ifndef TILEWRIGHT_DRIVER
#define TILEWRIGHT_DRIVER

/* All that the library asks of an NPU. A function that returns text returns null, or a message that lasts until the
 * device's next call. Each context opens a device of its own, and calls it from one thread at a time. */
typedef struct tw_driver {
    const char *(*open)(void **device); /* If it sets `*device`, `close` follows even after a failure. */
    void (*close)(void *device);
    const char *(*load)(void *device, const void *code, int64_t bytes, const char *name, void **program);
    /* 0 if there is no memory. The steps on the CPU work in it too, so it must be mapped, at a multiple of 64. */
    int64_t (*allocate)(void *device, int64_t bytes, int zeroed);
    void (*free)(void *device, int64_t address);
    const char *(*copy)(void *device, int64_t target, int64_t source, int64_t bytes);
    /* The first argument is the address of an int64_t, to which the program's cycles are added before `wait` returns.
     * The address and the bytes of each region of DRAM follow. */
    const char *(*launch)(void *device, void *program, const int64_t *arguments, int64_t count);
    const char *(*wait)(void *device);
} tw_driver;

#endif

/* The table that this model goes through. To use real hardware, overwrite it while no context exists.
 *
 * At first it runs the simulator in a child process, by the Python that made this export, or by TILEWRIGHT_PYTHON. */
tw_driver *${NAME}_driver(void);
//end
//if sized

/* This model has dynamic sizes, control flow or state. A call takes three steps: set the sizes, prepare, and run.
 * While the sizes stay the same the first can be left out, and while the outputs' shapes do, the second.
 *
 * In the ports above, a dynamic axis and `bytes` are -1. State is no port: each context has its own, which a run changes
 * only if it succeeds. */

/* The dynamic dimensions of the inputs. Null past the last. */
const tw_dimension *${NAME}_dimension(int index);

/* Either sets the sizes for the calls that follow: from a size for each dimension, or from a shape for each input, with
 * as many axes as its port. The shape of an input without dynamic axes may be null. After a failure no sizes are set. */
tw_status ${NAME}_set_sizes(${NAME}_context *context, const int64_t *sizes);
tw_status ${NAME}_set_shapes(${NAME}_context *context, const int64_t *const *shapes);

/* Works out the outputs' shapes for the next run. They may also depend on the state, and on an element of an input, if
 * the list at the top says that one is read; otherwise `inputs` may be null. A run that would write other shapes than
 * those last worked out gives TW_NOT_PREPARED. */
tw_status ${NAME}_prepare(${NAME}_context *context, const void *const *inputs);

/* The ports that a run goes by: an input as the sizes were last set, and an output as it was last prepared. They belong
 * to the context, and change with it. Null past the last. */
const tw_port *${NAME}_current_input(const ${NAME}_context *context, int index);
const tw_port *${NAME}_current_output(const ${NAME}_context *context, int index);

/* The elements of an output, after a run that has succeeded.
 *
 * If the list at the top says that its shape is known only after a run, the context has the memory for it, and keeps
 * that until the next call. `prepare` then gives -1 for its `bytes`, the pointer that `run` is given for it is ignored,
 * and `current_output` has its shape after the run. For any other output this is the pointer that `run` was given. */
const void *${NAME}_result(const ${NAME}_context *context, int index);

/* Puts the state back to what it was before the first run. The sizes stay. */
tw_status ${NAME}_reset(${NAME}_context *context);

/* Why the last call on the context failed, naming the dimension or the nodes. It is valid until the next call. A call
 * that gave TW_BUSY does not count. */
const char *${NAME}_error(const ${NAME}_context *context);
//end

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

//if sized
    tw_status set_sizes(const int64_t *sizes) {
        return context_ ? status_ = ${NAME}_set_sizes(context_, sizes) : status_;
    }

    tw_status set_shapes(const int64_t *const *shapes) {
        return context_ ? status_ = ${NAME}_set_shapes(context_, shapes) : status_;
    }

    tw_status prepare(const void *const *inputs = nullptr) {
        return context_ ? status_ = ${NAME}_prepare(context_, inputs) : status_;
    }

    tw_status reset() { return context_ ? status_ = ${NAME}_reset(context_) : status_; }

    const tw_port *input(int index) const { return ${NAME}_current_input(context_, index); }
    const tw_port *output(int index) const { return ${NAME}_current_output(context_, index); }
    const void *result(int index) const { return ${NAME}_result(context_, index); }

    /* Of the construction, or of the last call. */
//else
    /* Of the construction, or of the last run. */
//end
    tw_status status() const { return status_; }

//if simulated
    int64_t cycles() const { return ${NAME}_cycles(context_); }

//end
    const char *message() const {
//if sized
        return context_ ? ${NAME}_error(context_) : ${NAME}_message(status_);
//else
        const char *step = ${NAME}_failed_step(context_);
        return step ? step : ${NAME}_message(status_);
//end
    }

  private:
    ${NAME}_context *context_;
    tw_status status_;
};
#endif

#endif
