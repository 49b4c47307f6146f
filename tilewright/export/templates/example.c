/* $MARK
 *
//if sized
 *     example [WEIGHTS [SIZE... [INPUT... [OUTPUT...]]]]
 *
 * There is a size for each dynamic dimension, in the header's order. One that is not given is 1, or the nearest in range.
//else
 *     example [WEIGHTS [INPUT... [OUTPUT...]]]
//end
 *
 * Runs the model once. Inputs and outputs are files of raw elements, as NumPy's `tofile` writes them. An input that is
 * not given is zeros.
 */
#include <stdio.h>
#include <stdlib.h>

#include "$NAME.h"

static void fail(const char *what, const char *why) {
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

static void describe(const char *kind, const tw_port *port) {
    printf("%s %s: %s[", kind, port->name, port->dtype);
    for (int axis = 0; axis < port->rank; axis++) printf("%s%lld", axis ? ", " : "", (long long)port->shape[axis]);
    printf("]\n");
}

/* An output whose shape values decide has no size yet, and the context has the memory for it. */
static void *allocate(const char *kind, const tw_port *port) {
    if (port->bytes < 0) return NULL;
    void *data = calloc((size_t)port->bytes + 1, 1);
    if (!data) fail(port->name, "out of memory");
    describe(kind, port);
    return data;
}

static void read_file(const char *path, void *data, size_t bytes) {
    FILE *file = fopen(path, "rb");
    if (!file) fail(path, "cannot be opened");
    if (fread(data, 1, bytes, file) != bytes || fgetc(file) != EOF) fail(path, "does not have the size of its input");
    fclose(file);
}

static void write_file(const char *path, const void *data, size_t bytes) {
    FILE *file = fopen(path, "wb");
    if (!file || (bytes && fwrite(data, 1, bytes, file) != bytes) || fclose(file)) fail(path, "cannot be written");
}

//if sized
static int64_t read_size(const char *text) {
    char *end;
    int64_t size = strtoll(text, &end, 10);
    if (end == text || *end) fail(text, "is not a size");
    return size;
}

//end
int main(int argc, char **argv) {
    const char *weights = argc > 1 ? argv[1] : "$NAME.weights";
    void *inputs[${MACRO}_INPUTS + 1], *outputs[${MACRO}_OUTPUTS + 1];
    int argument = 2;

    ${NAME}_context *context;
    tw_status status = ${NAME}_create(weights, 0, &context);
    if (status != TW_OK) fail(weights, ${NAME}_message(status));

//if sized
    int64_t sizes[${MACRO}_DIMENSIONS + 1];
    for (int n = 0; n < ${MACRO}_DIMENSIONS; n++) {
        const tw_dimension *dimension = ${NAME}_dimension(n);
        sizes[n] = dimension->least > 0 ? dimension->least : dimension->most > 0;
        if (argument < argc) sizes[n] = read_size(argv[argument++]);
    }
    if (${NAME}_set_sizes(context, sizes) != TW_OK) fail("wrong sizes", ${NAME}_error(context));

    for (int n = 0; n < ${MACRO}_INPUTS; n++) {
        const tw_port *port = ${NAME}_current_input(context, n);
        inputs[n] = allocate("input", port);
        if (argument < argc) read_file(argv[argument++], inputs[n], (size_t)port->bytes);
    }
    if (${NAME}_prepare(context, (const void *const *)inputs) != TW_OK) fail("wrong sizes", ${NAME}_error(context));
    for (int n = 0; n < ${MACRO}_OUTPUTS; n++) outputs[n] = allocate("output", ${NAME}_current_output(context, n));

    status = ${NAME}_run(context, (const void *const *)inputs, outputs);
    if (status != TW_OK) fail("the model failed", ${NAME}_error(context));
//else
    for (int n = 0; n < ${MACRO}_INPUTS; n++) {
        inputs[n] = allocate("input", ${NAME}_input(n));
        if (argument < argc) read_file(argv[argument++], inputs[n], (size_t)${NAME}_input(n)->bytes);
    }
    for (int n = 0; n < ${MACRO}_OUTPUTS; n++) outputs[n] = allocate("output", ${NAME}_output(n));

    status = ${NAME}_run(context, (const void *const *)inputs, outputs);
    if (status == TW_INDEX_OUT_OF_RANGE) fail("the model failed", ${NAME}_failed_step(context));
    if (status != TW_OK) fail("the model failed", ${NAME}_message(status));
//end
    printf("ran the code for %s\n", ${NAME}_cpu());
//if simulated
    printf("%lld simulated cycles\n", (long long)${NAME}_cycles(context));
//end

    for (int n = 0; n < ${MACRO}_OUTPUTS; n++) {
//if sized
        const tw_port *port = ${NAME}_current_output(context, n);
        if (!outputs[n]) describe("output", port);
        if (argument < argc) write_file(argv[argument++], ${NAME}_result(context, n), (size_t)port->bytes);
//else
        if (argument < argc) write_file(argv[argument++], outputs[n], (size_t)${NAME}_output(n)->bytes);
//end
        free(outputs[n]);
    }
    for (int n = 0; n < ${MACRO}_INPUTS; n++) free(inputs[n]);
    ${NAME}_destroy(context);
    return 0;
}
