/* Uses two exported models, `a` and `b`, rightly and wrongly. tests/export/test_export.py defines them. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "a/tw_a.h"
#include "b/tw_b.h"

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))
enum { N = 256 * 256 };

/* a: y = x + x, for N floats. */
static tw_status twice(tw_a_context *context, float first) {
    float *x = malloc(2 * N * sizeof(float)), *y = x + N;
    for (int n = 0; n < N; n++) x[n] = first + n;
    tw_status status = tw_a_run(context, (const void *[]){x}, (void *[]){y});
    for (int n = 0; n < N && status == TW_OK; n++) CHECK(y[n] == 2 * (first + n));
    free(x);
    return status;
}

static void *caller(void *shared) {
    tw_a_context *context = shared;
    if (!shared) CHECK(tw_a_create("a/tw_a.weights", 2, &context) == TW_OK);
    for (int call = 0; call < 20; call++) {
        tw_status status = twice(context, call);
        CHECK(status == TW_OK || (shared && status == TW_BUSY));
    }
    if (!shared) tw_a_destroy(context);
    return NULL;
}

static int entries(const char *path) {
    int count = 0;
    DIR *folder = opendir(path);
    while (readdir(folder)) count++;
    closedir(folder);
    return count - 2;
}

/* A thread that has been joined may stay listed for a moment. */
static int has_threads(int count) {
    for (int tries = 0; tries < 5000 && entries("/proc/self/task") != count; tries++) usleep(1000);
    return entries("/proc/self/task") == count;
}

int main(void) {
    tw_a_context *a;
    tw_b_context *b;
    int files = entries("/proc/self/fd");
    CHECK(tw_a_create("missing", 1, &a) == TW_UNREADABLE_WEIGHTS && errno == ENOENT && !a);
    CHECK(tw_a_create("b/tw_b.weights", 1, &a) == TW_WRONG_WEIGHTS);
    CHECK(tw_a_create(NULL, 1, &a) == TW_BAD_ARGUMENT && tw_a_create("a/tw_a.weights", 1, NULL) == TW_BAD_ARGUMENT);
    CHECK(tw_a_create("a/tw_a.weights", -1, &a) == TW_BAD_ARGUMENT);
    CHECK(!strcmp(tw_a_message(TW_OK), "no error") && !strcmp(tw_a_message((tw_status)99), "unknown status"));
    CHECK(tw_a_create("a/tw_a.weights", 3, &a) == TW_OK && tw_b_create("b/tw_b.weights", 1, &b) == TW_OK);
    CHECK(has_threads(3) && twice(a, 1) == TW_OK);

    const tw_port *port = tw_a_input(0);
    CHECK(port->rank == 2 && port->shape[1] == 256 && port->bytes == 4 * N && !strcmp(port->dtype, "float32"));
    CHECK(!tw_a_input(1) && !tw_a_input(-1) && tw_a_output(0) && !tw_a_output(TW_A_OUTPUTS));

    /* b: element `index` of the 100 squares. */
    int64_t index = 7;
    float square[2];
    const void *in[] = {&index};
    CHECK(tw_b_run(b, in, (void *[]){square}) == TW_OK && square[0] == 49);
    index = 100;
    CHECK(tw_b_run(b, in, (void *[]){square}) == TW_INDEX_OUT_OF_RANGE && strstr(tw_b_failed_step(b), "gather"));
    index = 9;
    CHECK(tw_b_run(b, in, (void *[]){square}) == TW_OK && square[0] == 81 && !tw_b_failed_step(b));
    CHECK(tw_b_run(b, in, (void *[]){NULL}) == TW_BAD_ARGUMENT && tw_b_run(b, NULL, NULL) == TW_BAD_ARGUMENT);
    CHECK(tw_b_run(b, in, (void *[]){(char *)square + 1}) == TW_BAD_ARGUMENT);
    CHECK(tw_b_run(b, in, (void *[]){(char *)&index + 4}) == TW_BAD_ARGUMENT && index == 9);
    CHECK(tw_b_run(NULL, in, (void *[]){square}) == TW_BAD_ARGUMENT);

    for (int runs = 0; runs < 2; runs++) {
        int status;
        if (!fork()) {
            CHECK(!runs || (twice(a, 5) == TW_OK && has_threads(3)));
            tw_a_destroy(a);
            _exit(0);
        }
        CHECK(wait(&status) > 0 && status == 0);
    }

    pthread_t callers[6];
    for (int n = 0; n < 6; n++) CHECK(!pthread_create(&callers[n], NULL, caller, n % 2 ? a : NULL));
    for (int n = 0; n < 6; n++) pthread_join(callers[n], NULL);
    tw_a_destroy(a);
    tw_b_destroy(b);
    tw_a_destroy(NULL);
    CHECK(has_threads(1) && entries("/proc/self/fd") == files);

    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(!sched_setaffinity(0, sizeof one, &one) && tw_a_create("a/tw_a.weights", 0, &a) == TW_OK && has_threads(1));
    tw_a_destroy(a);

    char line[4096];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps)) CHECK(!strstr(line, ".weights") && !strstr(line, "rwx"));
    fclose(maps);
    puts(port->name);
}
