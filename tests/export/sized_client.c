/* Uses the exports of `dense` and `history` in programs.py, rightly and wrongly. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dense/tw_dense.h"
#include "history/tw_history.h"

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))
#define SAYS(text) strstr(tw_history_error(context), text)

/* Appends rows that count up from `first`, and checks that the whole cache counts up from 0. */
static tw_status append(tw_history_context *context, int first, int rows, int64_t index) {
    CHECK(tw_history_set_sizes(context, (int64_t[]){1, rows}) == TW_OK);
    tw_status status = tw_history_prepare(context, NULL);
    if (status != TW_OK) return status;
    const tw_port *port = tw_history_current_output(context, 0);
    CHECK(port->rank == 3 && port->shape[1] == first + rows && port->bytes == 8 * (first + rows));
    float *x = malloc((size_t)tw_history_current_input(context, 0)->bytes), *y = malloc((size_t)port->bytes), square;
    for (int n = 0; n < 2 * rows; n++) x[n] = (float)(2 * first + n);
    status = tw_history_run(context, (const void *[]){x, &index}, (void *[]){y, &square});
    for (int n = 0; n < 2 * (first + rows) && status == TW_OK; n++) CHECK(y[n] == 2 * n && square == index * index);
    free(x);
    free(y);
    return status;
}

static void use_state(void) {
    tw_history_context *context, *other;
    CHECK(tw_history_create("history/tw_history.weights", 2, &context) == TW_OK);
    CHECK(tw_history_create("history/tw_history.weights", 1, &other) == TW_OK);
    CHECK(TW_HISTORY_INPUTS == 2 && TW_HISTORY_OUTPUTS == 2 && TW_HISTORY_DIMENSIONS == 2);
    CHECK(!tw_history_input(2) && !tw_history_output(2) && !strcmp(tw_history_output(1)->name, "square"));
    CHECK(tw_history_run(context, NULL, NULL) == TW_NOT_PREPARED && SAYS("the dimension batch has no size"));

    CHECK(append(context, 0, 3, 2) == TW_OK && append(other, 0, 1, 3) == TW_OK && append(context, 3, 1, 4) == TW_OK);
    CHECK(append(context, 4, 3, 0) == TW_BAD_SIZE && SAYS("'past' is full") && SAYS("past_length is 4"));
    CHECK(!tw_history_failed_step(context));
    CHECK(append(context, 4, 1, 10) == TW_INDEX_OUT_OF_RANGE && SAYS("gather") && tw_history_failed_step(context));
    CHECK(tw_history_set_sizes(context, (int64_t[]){2, 1}) == TW_OK);
    CHECK(tw_history_prepare(context, NULL) == TW_BAD_SIZE && SAYS("batch is 2 in input 'new', but 1 in 'past'"));
    CHECK(append(context, 4, 1, 9) == TW_OK && SAYS("no error"));

    /* The output has grown with the cache, past the memory that the caller had for it. */
    float x[2] = {0}, y[10], square;
    const void *inputs[] = {x, &(int64_t){0}};
    CHECK(tw_history_run(context, inputs, (void *[]){y, &square}) == TW_NOT_PREPARED && SAYS("output 'twice'"));
    CHECK(append(context, 5, 1, 1) == TW_OK && append(other, 1, 5, 1) == TW_OK);

    CHECK(tw_history_reset(context) == TW_OK && tw_history_reset(NULL) == TW_BAD_ARGUMENT);
    CHECK(tw_history_set_sizes(context, (int64_t[]){2, 1}) == TW_OK && tw_history_prepare(context, NULL) == TW_OK);
    CHECK(append(context, 0, 6, 1) == TW_OK);
    tw_history_destroy(context);
    tw_history_destroy(other);
}

static void use_sizes(void) {
    tw_dense_context *context;
    CHECK(tw_dense_create("dense/tw_dense.weights", 2, &context) == TW_OK);
    const tw_dimension *length = tw_dense_dimension(1);
    CHECK(!strcmp(length->name, "length") && length->least == 0 && length->most == 300);
    CHECK(!tw_dense_dimension(TW_DENSE_DIMENSIONS) && !tw_dense_dimension(-1));
    CHECK(tw_dense_input(0)->shape[1] == -1 && tw_dense_input(0)->shape[2] == 24 && tw_dense_input(0)->bytes == -1);
    CHECK(!tw_dense_current_input(context, 2) && !tw_dense_current_output(context, -1));
    CHECK(!tw_dense_current_input(NULL, 0) && tw_dense_error(NULL) && tw_dense_prepare(NULL, NULL) == TW_BAD_ARGUMENT);

    const int64_t x[] = {1, 2, 24}, scale[] = {1, 2, 1}, longer[] = {1, 3, 1};
    float memory[48 + 2 + 80] = {0};
    const void *inputs[] = {memory, memory + 48};
    CHECK(tw_dense_set_shapes(context, (const int64_t *[]){x, scale}) == TW_OK);
    CHECK(tw_dense_run(context, inputs, (void *[]){memory + 50}) == TW_NOT_PREPARED);
    CHECK(tw_dense_prepare(context, NULL) == TW_OK && tw_dense_run(context, inputs, (void *[]){memory + 50}) == TW_OK);
    CHECK(tw_dense_run(context, inputs, (void *[]){memory + 49}) == TW_BAD_ARGUMENT);
    CHECK(tw_dense_run(context, NULL, (void *[]){memory + 50}) == TW_BAD_ARGUMENT);

    CHECK(tw_dense_set_shapes(context, (const int64_t *[]){x, longer}) == TW_BAD_SIZE);
    CHECK(!strcmp(tw_dense_error(context), "the dimension length is 2 in input 'x', but 3 in 'scale'"));
    CHECK(tw_dense_run(context, inputs, (void *[]){memory + 50}) == TW_NOT_PREPARED);
    CHECK(tw_dense_set_shapes(context, (const int64_t *[]){x, x}) == TW_BAD_SIZE);
    CHECK(!strcmp(tw_dense_error(context), "axis 2 of input 'scale' is 24, but the model takes 1 there"));
    CHECK(tw_dense_set_shapes(context, (const int64_t *[]){x, NULL}) == TW_BAD_ARGUMENT);
    CHECK(tw_dense_set_shapes(context, NULL) == TW_BAD_ARGUMENT);
    CHECK(tw_dense_set_sizes(context, NULL) == TW_BAD_ARGUMENT);
    CHECK(tw_dense_set_sizes(context, (int64_t[]){1, -1}) == TW_BAD_SIZE);
    CHECK(tw_dense_set_sizes(context, (int64_t[]){5, 1}) == TW_BAD_SIZE);
    puts(tw_dense_error(context));
    tw_dense_destroy(context);
}

int main(void) {
    use_state();
    use_sizes();
    return 0;
}
