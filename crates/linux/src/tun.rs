//! A network device whose packets a process reads and writes, as the default route of this namespace.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::process::Pid;

use crate::checked;

const NAME: &str = "eth0";
/// As large as IP allows, so that nothing is fragmented and few packets carry a stream.
const MTU: u32 = 65520;

/// Opens the device's driver, for [`Device::create`]. The present network namespace is the one it keeps.
pub fn open() -> io::Result<OwnedFd> {
    Ok(rustix::fs::open("/dev/net/tun", OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?)
}

/// The means to configure a device, which lasts as long as its driver is open.
pub struct Device {
    index: [u8; 4],
    netlink: OwnedFd,
}

impl Device {
    pub fn create(driver: impl AsFd) -> io::Result<Self> {
        // SAFETY: `ifreq` is plain data, for which zero is valid.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_name.iter_mut().zip(NAME.bytes()).for_each(|(slot, byte)| *slot = byte as _);
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as _;
        // SAFETY: this request reads and writes one `ifreq`.
        checked(unsafe { libc::ioctl(driver.as_fd().as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;

        let device = Self::find()?;
        device.raise(MTU).map(|()| device)
    }

    /// The device that this namespace has already, such as a virtual machine's.
    pub fn find() -> io::Result<Self> {
        let netlink = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        Ok(Self { index: net::netdevice::name_to_index(&netlink, NAME)?.to_ne_bytes(), netlink })
    }

    fn raise(&self, mtu: u32) -> io::Result<()> {
        // An `ifinfomsg`: no family or type, the device, the flags, and which of them to change.
        let up = libc::IFF_UP.to_ne_bytes();
        let link = [[0; 4], self.index, up, up];
        self.request(libc::RTM_SETLINK, link.as_flattened(), libc::IFLA_MTU, &mtu.to_ne_bytes())
    }

    /// Moves the device to the network namespace of a process.
    pub fn give_to(self, process: Pid) -> io::Result<()> {
        let (link, pid) = ([[0; 4], self.index, [0; 4], [0; 4]], process.as_raw_pid().to_ne_bytes());
        self.request(libc::RTM_SETLINK, link.as_flattened(), libc::IFLA_NET_NS_PID, &pid)
    }

    /// Raises an Ethernet device with an address in a /24, and routes all else through a neighbour there.
    pub fn route_through(&self, address: Ipv4Addr, gateway: Ipv4Addr) -> io::Result<()> {
        const ETHERNET_MTU: u32 = 1500;
        self.raise(ETHERNET_MTU)?;
        let family = libc::AF_INET as u8;
        let own = [[family, 24, 0, 0], self.index];
        self.request(libc::RTM_NEWADDR, own.as_flattened(), libc::IFA_LOCAL, &address.octets())?;
        let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_UNIVERSE, libc::RTN_UNICAST];
        let route = [[family, 0, 0, 0], kind, [0; 4]];
        self.request(libc::RTM_NEWROUTE, route.as_flattened(), libc::RTA_GATEWAY, &gateway.octets())
    }

    /// Gives the device one address, and routes every other of that family through it.
    pub fn route_from(&self, address: IpAddr) -> io::Result<()> {
        let (family, octets) = match address {
            IpAddr::V4(address) => (libc::AF_INET as u8, address.octets().to_vec()),
            IpAddr::V6(address) => (libc::AF_INET6 as u8, address.octets().to_vec()),
        };
        // An `ifaddrmsg`: the family, the prefix's length, flags, the scope and the device.
        let own = [[family, octets.len() as u8 * 8, libc::IFA_F_NODAD as u8, 0], self.index];
        self.request(libc::RTM_NEWADDR, own.as_flattened(), libc::IFA_LOCAL, &octets)?;
        // An `rtmsg`, whose empty prefixes make it the default route.
        let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_LINK, libc::RTN_UNICAST];
        let route = [[family, 0, 0, 0], kind, [0; 4]];
        self.request(libc::RTM_NEWROUTE, route.as_flattened(), libc::RTA_OIF, &self.index)
    }

    /// Sends a message with one attribute, whose value is a multiple of four bytes long.
    fn request(&self, kind: u16, body: &[u8], attribute: u16, value: &[u8]) -> io::Result<()> {
        const HEADER_LEN: usize = size_of::<libc::nlmsghdr>();
        let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16;
        let attribute_len = 4 + value.len();
        let message = [
            &((HEADER_LEN + body.len() + attribute_len) as u32).to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &[0; 8],
            body,
            &(attribute_len as u16).to_ne_bytes(),
            &attribute.to_ne_bytes(),
            value,
        ];
        net::send(&self.netlink, &message.concat(), SendFlags::empty())?;
        let mut reply = [0; HEADER_LEN + 4];
        net::recv(&self.netlink, &mut reply, RecvFlags::empty())?;
        let [.., a, b, c, d] = reply;
        match i32::from_ne_bytes([a, b, c, d]) {
            0 => Ok(()),
            negated => Err(io::Error::from_raw_os_error(-negated)),
        }
    }
}
