// Messages between the ranks of one communicator, as files in $STANDIN_FOLDER. Only receiving waits.
#pragma once

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include "standin.h"

namespace standin {

inline std::string in_folder(const std::string& name) {
    const char* folder = std::getenv("STANDIN_FOLDER");
    if (!folder) fail("NCCL needs STANDIN_FOLDER to name a folder that the ranks share");
    return std::string(folder) + "/" + name;
}

class Mailbox {
public:
    Mailbox(std::string name, int rank) : name_(std::move(name)), rank_(rank) {}

    void send(int peer, const void* data, size_t size) {
        std::string message = path(rank_, peer, sent_[peer]++), draft = message + ".draft";
        if (!std::ofstream(draft, std::ios::binary).write(static_cast<const char*>(data), size).flush()) {
            fail("can't write " + draft);
        }
        std::filesystem::rename(draft, message);
    }

    void receive(int peer, void* data, size_t size) {
        std::string message = path(peer, rank_, received_[peer]++);
        for (int pause = 100; !std::filesystem::exists(message); pause = std::min(2 * pause, 5000)) usleep(pause);
        if (std::filesystem::file_size(message) != size) fail("the ranks disagree on the size of " + message);
        std::ifstream(message, std::ios::binary).read(static_cast<char*>(data), size);
        std::filesystem::remove(message);
    }

private:
    std::string path(int from, int to, int number) const {
        return in_folder(name_ + "-" + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number));
    }

    std::string name_;
    int rank_;
    std::map<int, int> sent_, received_;  // for each peer
};

}  // namespace standin
