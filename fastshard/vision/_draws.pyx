"""Random numbers from torch's global generator, drawn as torchvision's transforms draw them."""

from libc.math cimport exp, fabs, log, rint

import torch

cdef object generator = torch.default_generator
cdef dict CPU_FLOATS = {"dtype": torch.float32, "device": "cpu"}

# torch computes in float32, with an exp and a multiply-add that vary by machine. This is several times their error.
cdef double RELATIVE_DOUBT = 2e-6


cdef class Draws:
    """Draws by calling torch: slow, and right by construction. `commit` keeps the draws and `undo` takes them back."""

    def __init__(self):
        self.state = generator.get_state()

    cpdef double uniform(self, double low, double high) except? -1:
        return torch.empty(1, **CPU_FLOATS).uniform_(low, high).item()

    cpdef double log_uniform(self, double low, double high) except? -1:
        bounds = torch.tensor([low, high], **CPU_FLOATS).log().tolist()
        return torch.empty(1, **CPU_FLOATS).uniform_(*bounds).exp().item()

    cpdef Py_ssize_t below(self, Py_ssize_t limit) except -1:
        return torch.randint(limit, (), device="cpu").item()

    cdef Py_ssize_t round(self, double value) noexcept:
        """Rounds a size that was computed from draws, half to even."""
        return <Py_ssize_t>rint(value)

    cpdef commit(self):
        pass

    cpdef undo(self):
        generator.set_state(self.state)


cdef class NativeDraws(Draws):
    """Draws by stepping a copy of the generator's Mersenne Twister."""

    def __init__(self):
        self.state = generator.get_state()
        self.twister = <Twister*><size_t>self.state.data_ptr()
        self.original = self.twister[0]

    cdef uint32_t next_word(self) noexcept:
        cdef Twister* twister = self.twister
        twister.left -= 1
        if twister.left == 0:
            twist(twister)
        cdef uint32_t word = <uint32_t>twister.words[twister.next % TWISTER_WORDS]
        twister.next += 1
        word ^= word >> 11
        word ^= (word << 7) & 0x9D2C5680U
        word ^= (word << 15) & 0xEFC60000U
        return word ^ (word >> 18)

    cpdef double uniform(self, double low, double high) except? -1:
        cdef double fraction = (self.next_word() & 0xFFFFFF) / 16777216.0
        return low + fraction * (high - low)

    cpdef double log_uniform(self, double low, double high) except? -1:
        return exp(self.uniform(log(low), log(high)))

    cpdef Py_ssize_t below(self, Py_ssize_t limit) except -1:
        # From here up, how many words torch takes depends on its version.
        self.doubtful |= limit >= 1 << 28
        return self.next_word() % limit

    cdef Py_ssize_t round(self, double value) noexcept:
        cdef double nearest = rint(value)
        self.doubtful |= 0.5 - fabs(value - nearest) < value * RELATIVE_DOUBT
        return <Py_ssize_t>nearest

    cpdef commit(self):
        generator.set_state(self.state)

    cpdef undo(self):
        self.twister[0] = self.original
        self.commit()


cdef void twist(Twister* twister) noexcept:
    cdef uint64_t* words = twister.words
    cdef uint64_t joined
    cdef int i
    for i in range(TWISTER_WORDS):
        joined = (words[i] & 0x80000000U) | (words[(i + 1) % TWISTER_WORDS] & 0x7FFFFFFFU)
        words[i] = words[(i + 397) % TWISTER_WORDS] ^ (joined >> 1) ^ ((joined & 1) * 0x9908B0DFU)
    twister.left = TWISTER_WORDS
    twister.next = 0


def native_draws_match_torch():
    """Whether this torch lays out and steps its generator as `NativeDraws` assumes. Leaves the generator as it was."""
    cdef Draws native, reference = Draws()
    if reference.state.numel() < sizeof(Twister):
        return False
    try:
        # A freshly seeded generator twists at its first draw, so a few draws cover everything.
        generator.manual_seed(1)
        native = NativeDraws()
        for limit in (1, 7, 1000, 99991):
            if native.below(limit) != reference.below(limit) or native.uniform(0, 1) != reference.uniform(0, 1):
                return False
            if fabs(native.log_uniform(0.5, 2) - reference.log_uniform(0.5, 2)) > RELATIVE_DOUBT:
                return False
        return torch.equal(native.state, generator.get_state())
    finally:
        reference.undo()
