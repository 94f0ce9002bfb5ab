// NCCL. Each call goes into the trace, and into a log for replay.py. If values are kept, it is also carried out,
// before the call or its group returns.
#include <algorithm>
#include <cstring>
#include <functional>
#include <mutex>
#include <random>
#include <utility>
#include <vector>

#include "mailbox.h"
#include "reduction.h"
#include "standin.h"

namespace standin {
namespace {

struct UniqueId {
    char text[128];
};

struct Communicator {
    Communicator(const std::string& name, int size, int rank)
        : name(name), size(size), rank(rank), device(current_device()), collective(name, rank),
          direct(name + "-direct", rank) {}

    std::string name;
    int size, rank, device, splits = 0;
    Mailbox collective, direct;
};

struct Call {
    Communicator* communicator;
    const char* name;
    size_t count = 0;
    Type type = UINT8;
    int reduction = -1, peer = -1;  // the peer of a broadcast or a reduce is its root
    std::function<void()> send = [] {}, receive = [] {};
};

thread_local int group_depth = 0;
thread_local std::vector<Call> group;

// One line for each group, written before anything waits, so that the log of a job that hangs says why.
void log(const std::vector<Call>& calls) {
    static std::mutex mutex;
    std::lock_guard lock(mutex);
    static std::ofstream file(in_folder(std::to_string(getpid()) + ".nccl"));
    for (const Call& call : calls) {
        const Communicator& among = *call.communicator;
        file << among.name << ' ' << among.size << ' ' << among.rank << ' ' << call.name << ' ' << call.count << ' '
             << call.type << ' ' << call.reduction << ' ' << call.peer << ';';
    }
    file << std::endl;
}

int finish_group() {
    if (group_depth > 0 || group.empty()) return 0;
    std::vector<Call> calls = std::exchange(group, {});
    log(calls);
    if (keeps_values()) {
        for (Call& call : calls) call.send();
        for (Call& call : calls) call.receive();
    }
    return 0;
}

// `whole` is the number of elements in the larger of the call's two buffers.
int submit(Call call, const void* buffer, size_t whole) {
    const Communicator& among = *call.communicator;
    if (call.count && owner(buffer) != among.device) fail(std::string(call.name) + " got memory of another device");
    if (is_tracing()) record("nccl", call.name + (" " + std::to_string(among.size)), whole * size_of(call.type));
    group.push_back(std::move(call));
    return finish_group();
}

// Rank r gets the `size` bytes at r * stride.
void send_to_all(Communicator* among, const void* data, size_t size, size_t stride) {
    for (int peer = 0; peer < among->size; ++peer) {
        among->collective.send(peer, static_cast<const char*>(data) + peer * stride, size);
    }
}

void receive_from_all(Communicator* among, void* data, size_t size) {
    for (int peer = 0; peer < among->size; ++peer) {
        among->collective.receive(peer, static_cast<char*>(data) + peer * size, size);
    }
}

void reduce_from_all(Communicator* among, void* out, size_t count, Type type, Reduction reduction) {
    std::vector<char> parts(among->size * count * size_of(type));
    receive_from_all(among, parts.data(), count * size_of(type));
    reduce(out, parts.data(), count, among->size, type, reduction);
}

// Setting up waits for every member, whether or not values are kept.
template <class T>
std::vector<T> meet(Communicator* among, const char* name, T mine) {
    log({{among, name}});
    std::vector<T> all(among->size);
    send_to_all(among, &mine, sizeof mine, 0);
    receive_from_all(among, all.data(), sizeof mine);
    return all;
}

}  // namespace

// Communicators

EXPORT int ncclGetVersion(int* version) {
    *version = 22809;
    return 0;
}

EXPORT int ncclGetUniqueId(UniqueId* id) {
    *id = {};
    std::snprintf(id->text, sizeof id->text, "%08x", std::random_device()());
    return 0;
}

EXPORT int ncclCommInitRankConfig(Communicator** made, int size, UniqueId id, int rank) {
    *made = new Communicator(id.text, size, rank);
    meet(*made, "init", rank);
    return 0;
}

EXPORT int ncclCommSplit(Communicator* parent, int colour, int key, Communicator** made) {
    struct Member {
        int colour, key, rank;
    };
    auto members = meet(parent, "split", Member{colour, key, parent->rank});
    int size = 0, rank = 0;
    for (const Member& other : members) {
        size += other.colour == colour;
        rank += other.colour == colour && std::pair(other.key, other.rank) < std::pair(key, parent->rank);
    }
    std::string name = parent->name + "." + std::to_string(parent->splits++) + "." + std::to_string(colour);
    *made = colour < 0 ? nullptr : new Communicator(name, size, rank);
    return 0;
}

EXPORT int ncclCommCount(Communicator* communicator, int* size) {
    *size = communicator->size;
    return 0;
}

EXPORT int ncclCommGetAsyncError(Communicator*, int* error) { return *error = 0; }

EXPORT int ncclGroupStart() {
    ++group_depth;
    return 0;
}

EXPORT int ncclGroupEnd() {
    --group_depth;
    return finish_group();
}

// Collectives

EXPORT int ncclAllReduce(const void* in, void* out, size_t count, Type type, Reduction how, Communicator* among) {
    Call call{among, "all_reduce", count, type, how};
    call.send = [=] { send_to_all(among, in, count * size_of(type), 0); };
    call.receive = [=] { reduce_from_all(among, out, count, type, how); };
    return submit(call, in, count);
}

EXPORT int ncclReduceScatter(const void* in, void* out, size_t count, Type type, Reduction how, Communicator* among) {
    Call call{among, "reduce_scatter", count, type, how};
    call.send = [=] { send_to_all(among, in, count * size_of(type), count * size_of(type)); };
    call.receive = [=] { reduce_from_all(among, out, count, type, how); };
    return submit(call, in, count * among->size);
}

EXPORT int ncclReduce(const void* in, void* out, size_t count, Type type, Reduction how, int root,
                      Communicator* among) {
    Call call{among, "reduce", count, type, how, root};
    call.send = [=] { among->collective.send(root, in, count * size_of(type)); };
    if (among->rank == root) call.receive = [=] { reduce_from_all(among, out, count, type, how); };
    return submit(call, in, count);
}

EXPORT int ncclAllGather(const void* in, void* out, size_t count, Type type, Communicator* among) {
    Call call{among, "all_gather", count, type};
    call.send = [=] { send_to_all(among, in, count * size_of(type), 0); };
    call.receive = [=] { receive_from_all(among, out, count * size_of(type)); };
    return submit(call, out, count * among->size);
}

EXPORT int ncclBroadcast(const void* in, void* out, size_t count, Type type, int root, Communicator* among) {
    Call call{among, "broadcast", count, type, -1, root};
    if (among->rank == root) call.send = [=] { send_to_all(among, in, count * size_of(type), 0); };
    call.receive = [=] { among->collective.receive(root, out, count * size_of(type)); };
    return submit(call, out, count);
}

EXPORT int ncclBcast(void* data, size_t count, Type type, int root, Communicator* among) {
    return ncclBroadcast(data, data, count, type, root, among);
}

// Point to point

EXPORT int ncclSend(const void* in, size_t count, Type type, int peer, Communicator* among) {
    Call call{among, "send", count, type, -1, peer};
    call.send = [=] { among->direct.send(peer, in, count * size_of(type)); };
    return submit(call, in, count);
}

EXPORT int ncclRecv(void* out, size_t count, Type type, int peer, Communicator* among) {
    Call call{among, "receive", count, type, -1, peer};
    call.receive = [=] { among->direct.receive(peer, out, count * size_of(type)); };
    return submit(call, out, count);
}

}  // namespace standin
