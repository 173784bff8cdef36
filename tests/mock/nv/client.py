"""A minimal NVIDIA client that shares no code with hcq's driver, and whose methods are spelt out in numbers."""

import ctypes
import functools
import itertools
import mmap
import struct

import hcq
from hcq.hal.system import MAP_FIXED, READ_WRITE
from hcq.mock import Machine
from hcq.nv import loader
from hcq.nv.abi import qmd, rm, uvm
from hcq.nv.abi.branches import BRANCHES

# GPFIFO, compute and copy classes, then the QMD's layout and where bank 0 has the stack pointer.
CHIPS = {
    "sm_80": (0xC56F, 0xC6C0, 0xC6B5, qmd.QMDV03_00, 0x28),
    "sm_86": (0xC56F, 0xC7C0, 0xC7B5, qmd.QMDV03_00, 0x28),
    "sm_90": (0xC86F, 0xCBC0, 0xC8B5, qmd.QMDV04_00, 0x28),
    "sm_120": (0xCA6F, 0xCEC0, 0xCAB5, qmd.QMDV05_00, 0x37C),
}
SOURCE = """
extern "C" __global__ void next(int *out, const int *in) { out[threadIdx.x] = in[threadIdx.x] + 1; }
extern "C" __global__ void stack(int *out, const int *in) {
  volatile int numbers[40];
  for (int i = 0; i < 40; i++) numbers[i] = 3 * i;
  out[threadIdx.x] = numbers[in[threadIdx.x]];
}"""
DOORBELL_STORE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int)
ENTRIES = 16
HOST, COMPUTE, COPY = 0, 1, 4
WAIT_FOR_IDLE, DROP_CACHES = [0x8000_2044], [0x9011_25A6]


class StatusError(Exception):
    pass


def view(address, nbytes):
    return memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")


def words(address, count=1):
    return view(address, 4 * count).cast("I")


def pointer(record):
    return ctypes.addressof(ctypes.c_char.from_buffer(record.raw)) if record else 0


def method(subchannel, number, *data):
    return [1 << 29 | len(data) << 16 | subchannel << 13 | number >> 2, *data]


def high_low(value):
    return divmod(value, 1 << 32)


def semaphore(address, payload, operation):
    return method(HOST, 0x5C, *high_low(address)[::-1], *high_low(payload)[::-1], operation)


def release(address, payload):
    return semaphore(address, payload, 0x0010_0001)


def acquire(address, payload):
    return semaphore(address, payload, 2)


def copy(dest, src, nbytes, launch=0x182):
    return method(COPY, 0x400, *high_low(src), *high_low(dest), 0, 0, nbytes) + method(COPY, 0x300, launch)


def copy_release(address, payload, launch=0x0C):
    return method(COPY, 0x240, *high_low(address), payload) + method(COPY, 0x300, launch)


def send(descriptor):
    return method(COMPUTE, 0x2B4, descriptor >> 8) + method(COMPUTE, 0x2C0, 3)


@functools.cache
def cubin(arch):
    return loader.parse(hcq.compile(SOURCE, arch))


class Client:
    """It brings up every GPU, leaving out the step that `skip` names. `own` says whether it rings as hcq does."""

    def __init__(self, gpus="sm_90", *, skip=None, own=True, **options):
        self.machine = Machine(gpus, **options)
        self.system, self.skip, self.own = self.machine.system, skip, own
        self.branch = BRANCHES[int(self.system.options.nv_driver[:3])]
        self.handles, self.new_handles = {}, itertools.count(0x100)
        self.ctl = self.system.open("/dev/nvidiactl")
        self.root = self.escape(self.ctl, 0x2B, rm.NVOS64_PARAMETERS(hClass=0x41)).hObjectNew
        self.uvm_fd, self.mm_fd = self.system.open("/dev/nvidia-uvm"), self.system.open("/dev/nvidia-uvm")
        self.uvm("INITIALIZE")
        self.uvm("MM_INITIALIZE", self.mm_fd, uvmFd=self.uvm_fd)
        cards = bytearray(32 * 72)
        self.system.ioctl(self.ctl, 0xC000_46C8 | len(cards) << 16, cards)
        self.gpus = []
        for index, arch in enumerate(self.machine.archs):
            self.gpus.append(Gpu(self, arch, rm.nv_ioctl_card_info_t.view(cards, 72 * index)))

    def escape(self, fd, number, record):
        self.system.ioctl(fd, 0xC000_4600 | len(record.raw) << 16 | number, record.raw)
        record = record.params if "fd" in record.struct.fields else record
        if "status" in record.struct.fields and record.status:
            raise StatusError(rm.STATUS_NAMES[record.status])
        return record

    def allocate(self, parent, class_id, params=None):
        call = rm.NVOS64_PARAMETERS(hRoot=self.root, hObjectParent=parent, hClass=class_id, pAllocParms=pointer(params))
        return self.escape(self.ctl, 0x2B, call).hObjectNew

    def free(self, handle):
        self.escape(self.ctl, 0x29, rm.NVOS00_PARAMETERS(hRoot=self.root, hObjectOld=handle))

    def control(self, handle, command, params):
        call = rm.NVOS54_PARAMETERS(
            hClient=self.root, hObject=handle, cmd=command, params=pointer(params), paramsSize=len(params.raw)
        )
        self.escape(self.ctl, 0x2A, call)
        return params

    def uvm(self, name, fd=None, **fields):
        if name == self.skip:
            return
        layout = getattr(self.branch, f"UVM_{name}_PARAMS", None) or getattr(uvm, f"UVM_{name}_PARAMS")
        params = layout(rmStatus=0xFFFF, **{field: value for field, value in fields.items() if field in layout.fields})
        self.system.ioctl(fd or self.uvm_fd, getattr(uvm, f"UVM_{name}"), params.raw)
        if params.rmStatus:
            raise StatusError(rm.STATUS_NAMES[params.rmStatus])


class Gpu:
    def __init__(self, client, arch, card):
        self.client, self.system, self.arch, self.path = client, client.system, arch, f"/dev/nvidia{card.minor_number}"
        self.fifo_class, self.compute_class, self.copy_class, self.layout, self.stack_pointer = CHIPS[arch]
        self.fd = self.open()
        info = client.control(client.root, 0x205, rm.NV0000_CTRL_GPU_GET_ID_INFO_V2_PARAMS(gpuId=card.gpu_id))
        self.device = client.allocate(client.root, 0x80, rm.NV0080_ALLOC_PARAMETERS(deviceId=info.deviceInstance))
        self.subdevice = client.allocate(self.device, 0x2080)
        gid = client.control(self.subdevice, 0x2080014A, rm.NV2080_CTRL_GPU_GET_GID_INFO_PARAMS(flags=2))
        self.uuid = {"uuid": gid.data[:16]}
        self.usermode = self.map_for_cpu(client.allocate(self.subdevice, 0xC461), 0, 1 << 16)
        flags = 0 if client.skip == "EXTERNALLY_OWNED" else 0x48
        self.space = client.allocate(self.device, 0x90F1, client.branch.NV_VASPACE_ALLOCATION_PARAMETERS(flags=flags))
        client.uvm("REGISTER_GPU", gpu_uuid=self.uuid, rmCtrlFd=-1)
        client.uvm("REGISTER_GPU_VASPACE", gpuUuid=self.uuid, hClient=client.root, hVaSpace=self.space)

    def open(self):
        fd = self.system.open(self.path)
        if self.client.skip != "REGISTER_FD":
            self.client.escape(fd, 0xC9, rm.nv_ioctl_register_fd_t(ctl_fd=self.client.ctl))
        return fd

    def prepare_mapping(self, handle, nbytes, fd):
        params = {"hClient": self.client.root, "hDevice": self.device, "hMemory": handle, "length": nbytes}
        self.client.escape(self.client.ctl, 0x4E, rm.nv_ioctl_nvos33_parameters_with_fd(params=params, fd=fd))

    def map_for_cpu(self, handle, address, nbytes):
        fd = self.open()
        self.prepare_mapping(handle, nbytes, fd)
        address = self.system.mmap(address, nbytes, READ_WRITE, mmap.MAP_SHARED | (address and MAP_FIXED), fd)
        self.system.close(fd)
        return address

    def register(self, address, nbytes, flags=0x4000_1010):
        client = self.client
        params = {"hRoot": client.root, "hObjectParent": self.device, "hObjectNew": next(client.new_handles)}
        params |= {"hClass": 0x71, "flags": flags, "pMemory": address, "limit": nbytes - 1}
        return client.escape(self.fd, 0x27, rm.nv_ioctl_nvos02_parameters_with_fd(params=params, fd=-1)).hObjectNew

    def host(self, nbytes=4096):
        address = self.system.map_memory(nbytes)
        return self._adopt(address, nbytes, self.register(address, nbytes))

    def vram(self, nbytes=4096):
        params = self.client.branch.NV_MEMORY_ALLOCATION_PARAMS(owner=self.client.root, size=nbytes)
        return self._adopt(
            self.system.reserve(nbytes, low=True), nbytes, self.client.allocate(self.device, 0x40, params)
        )

    def _adopt(self, address, nbytes, handle):
        self.client.handles[address] = handle
        self.client.uvm("CREATE_EXTERNAL_RANGE", base=address, length=nbytes)
        self.map(address, nbytes)
        return address

    def map(self, address, nbytes=4096, kind=1):
        self.client.uvm(
            "MAP_EXTERNAL_ALLOCATION",
            base=address,
            length=nbytes,
            perGpuAttributes=[{"gpuUuid": self.uuid, "gpuMappingType": kind}],
            gpuAttributesCount=1,
            hClient=self.client.root,
            hMemory=self.client.handles[address],
        )

    def descriptor(self, out, source, name="next", **changes):
        """The address of a new QMD for 32 threads, with bank 0 behind it."""
        kernel, address = cubin(self.arch).kernel(name), self.host()
        fields = {
            "QMD_MAJOR_VERSION": int(self.layout.name[5]),
            "QMD_TYPE": 2,
            **dict.fromkeys(("GRID_WIDTH", "GRID_HEIGHT", "GRID_DEPTH"), 1),
            **dict.fromkeys(("CTA_RASTER_WIDTH", "CTA_RASTER_HEIGHT", "CTA_RASTER_DEPTH"), 1),
            "CTA_THREAD_DIMENSION0": 32,
            "CTA_THREAD_DIMENSION1": 1,
            "CTA_THREAD_DIMENSION2": 1,
            **dict.fromkeys(("REGISTER_COUNT", "REGISTER_COUNT_V"), kernel.registers),
            **{f"{which}_SM_CONFIG_SHARED_MEM_SIZE": 9 for which in ("MIN", "TARGET", "MAX")},
            "CONSTANT_BUFFER_VALID": 1,
            "CONSTANT_BUFFER_SIZE_SHIFTED4": 0x40,
            "INVALIDATE_SHADER_DATA_CACHE": 1,
            "CONSTANT_BUFFER_INVALIDATE": 1,
            "CWD_MEMBAR_TYPE": 1,
        }
        addresses = {"PROGRAM_ADDRESS": self.code + kernel.entry, "CONSTANT_BUFFER_ADDR": address + 0x200}
        for (field, value), shift in itertools.product(addresses.items(), (0, 4, 6)):
            suffix = f"_SHIFTED{shift}" if shift else ""
            fields[f"{field}_UPPER{suffix}"], fields[f"{field}_LOWER{suffix}"] = high_low(value >> shift)
        fields = {field: value for field, value in (fields | changes).items() if field in self.layout}
        view(address, 384)[:] = self.layout.encode(**fields).to_bytes(384, "little")
        struct.pack_into("I", view(address + 0x200, 0x400), self.stack_pointer, 0xFFFDC0)
        struct.pack_into("QQ", view(address + 0x200, 0x400), kernel.parameter_base, out, source)
        return address

    @functools.cached_property
    def code(self):
        address = self.host(1 << 16)
        image = cubin(self.arch).image(address)
        view(address, len(image))[:] = image
        return address

    def channel(self, engine=1):
        return Channel(self, engine)


class Channel:
    """In a group of its own. One page holds its ring and USERD, another its notifier."""

    def __init__(self, gpu, engine):
        client = gpu.client
        self.gpu, self.client, self.put = gpu, client, 0
        self.ring, self.notifier, self.pushbuffer = gpu.host(), gpu.host(), gpu.host(ENTRIES * 4096)
        group = rm.NV_CHANNEL_GROUP_ALLOCATION_PARAMETERS(engineType=engine, hVASpace=gpu.space)
        self.group = client.allocate(gpu.device, 0xA06C, group)
        params = client.branch.NV_CHANNEL_ALLOC_PARAMS(
            hObjectError=client.handles[self.notifier],
            gpFifoOffset=self.ring,
            gpFifoEntries=ENTRIES,
            hUserdMemory=[client.handles[self.ring]],
            userdOffset=[512],
        )
        self.handle = client.allocate(self.group, gpu.fifo_class, params)
        if engine == 1 and client.skip != "COMPUTE_OBJECT":
            self.compute = client.allocate(self.handle, gpu.compute_class)
        client.allocate(self.handle, gpu.copy_class)
        token = rm.NVC36F_CTRL_CMD_GPFIFO_GET_WORK_SUBMIT_TOKEN_PARAMS()
        self.token = client.control(self.handle, 0xC36F0108, token).workSubmitToken
        base = gpu.system.reserve(64 << 20, low=True)
        client.uvm(
            "REGISTER_CHANNEL", gpuUuid=gpu.uuid, hClient=client.root, hChannel=self.handle, base=base, length=64 << 20
        )
        if client.skip != "SCHEDULE":
            self.schedule()
        if engine == 1 and client.skip != "WINDOWS":
            self.submit(method(COMPUTE, 0x2A0, 0x7000, 0), method(COMPUTE, 0x7B0, 0x7100, 0))

    def schedule(self):
        self.client.control(self.group, 0xA06C0101, self.client.branch.NVA06C_CTRL_GPFIFO_SCHEDULE_PARAMS(bEnable=1))

    def submit(self, *commands, ring=True):
        """Return the address of the words."""
        flat, address = [word for command in commands for word in command], self.pushbuffer + 4096 * self.put
        struct.pack_into(f"{len(flat)}I", view(address, 4096), 0, *flat)
        self.submit_entry(address | len(flat) << 42, ring=ring)
        return address

    def submit_entry(self, entry, ring=True):
        struct.pack_into("Q", view(self.ring, 512), 8 * self.put, entry)
        self.put = words(self.ring + 512 + 0x8C)[0] = (self.put + 1) % ENTRIES
        if ring:
            self.ring_doorbell(self.token)

    def ring_doorbell(self, token):
        if self.client.own:
            store, context = self.gpu.system.doorbell
            DOORBELL_STORE(store)(context, self.gpu.usermode + 0x90, token, 4)
        else:
            words(self.gpu.usermode + 0x90)[0] = token

    def run(self, *commands):
        self.submit(*commands)
        self.client.machine.run()

    @property
    def xid(self):
        record = rm.NvNotification.view(view(self.notifier, 16))
        return record.info32 if record.status == 0xFFFF else None
