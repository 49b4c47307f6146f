/* $MARK
 *
//if sized
 *     example_cpp [WEIGHTS [SIZE... [INPUT... [OUTPUT...]]]]
//else
 *     example_cpp [WEIGHTS [INPUT... [OUTPUT...]]]
//end
 *
 * example.c, in C++.
 */
#include <fstream>
#include <iostream>
//if sized
#include <sstream>
//end
#include <string>
#include <vector>

#include "$NAME.h"

static int fail(const std::string &what, const std::string &why) {
    std::cerr << what << ": " << why << '\n';
    return 1;
}

int main(int argc, char **argv) {
    const char *weights = argc > 1 ? argv[1] : "$NAME.weights";
    $NAME model(weights);
    if (model.status() != TW_OK) return fail(weights, model.message());

    int argument = 2;
//if sized
    std::vector<int64_t> sizes;
    for (int n = 0; const tw_dimension *dimension = ${NAME}_dimension(n); n++) {
        sizes.push_back(dimension->least > 0 ? dimension->least : dimension->most > 0);
        if (argument >= argc) continue;
        std::istringstream text(argv[argument++]);
        if (!(text >> sizes.back()) || !text.eof()) return fail(text.str(), "is not a size");
    }
    if (model.set_sizes(sizes.data()) != TW_OK) return fail("wrong sizes", model.message());

//end
    std::vector<std::vector<char>> inputs, outputs;
    std::vector<const void *> sources;
    std::vector<void *> results;
//if sized
    for (int n = 0; const tw_port *port = model.input(n); n++) {
//else
    for (int n = 0; const tw_port *port = ${NAME}_input(n); n++) {
//end
        inputs.emplace_back(port->bytes);
        sources.push_back(inputs.back().data());
        if (argument >= argc) continue;
        std::ifstream file(argv[argument++], std::ios::binary);
        if (!file.read(inputs.back().data(), port->bytes) || file.peek() != std::ifstream::traits_type::eof())
            return fail(argv[argument - 1], "cannot be read, or does not have the size of its input");
    }
//if sized
    if (model.prepare(sources.data()) != TW_OK) return fail("wrong sizes", model.message());
    for (int n = 0; const tw_port *port = model.output(n); n++) {
//else
    for (int n = 0; const tw_port *port = ${NAME}_output(n); n++) {
//end
        outputs.emplace_back(port->bytes < 0 ? 0 : port->bytes);  // Values decide its shape, if it has no size yet.
        results.push_back(outputs.back().data());
    }

    if (model.run(sources.data(), results.data()) != TW_OK) return fail("the model failed", model.message());
    std::cout << "ran the code for " << ${NAME}_cpu() << '\n';
//if simulated
    std::cout << model.cycles() << " simulated cycles\n";
//end

    for (int n = 0; n < ${MACRO}_OUTPUTS && argument < argc; n++) {
        std::ofstream file(argv[argument++], std::ios::binary);
//if sized
        file.write(static_cast<const char *>(model.result(n)), model.output(n)->bytes);
//else
        file.write(outputs[n].data(), outputs[n].size());
//end
        if (!file.flush()) return fail(argv[argument - 1], "cannot be written");
    }
}
