//! Choices on machines that are described in a folder, as sysfs would describe them.

use std::fs;
use std::os::unix::fs::symlink;
use std::time::Duration;

use tempfile::TempDir;

use super::*;

struct Machine(TempDir);

const V1: &str = "IB/RoCE v1";
const V2: &str = "RoCE v2";

impl Machine {
    fn new() -> Self {
        Machine(TempDir::new().unwrap())
    }

    fn write(&self, path: &str, text: &str) -> &Self {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
        self
    }

    /// `name` is `device:port`. An empty type stands for a read that fails.
    fn port(&self, name: &str, layer: &str, active: bool, gids: &[(&str, &str)]) -> &Self {
        let (device, number) = name.split_once(':').unwrap();
        let port = format!("{device}/ports/{number}");
        self.write(&format!("{device}/node_type"), "1: CA")
            .write(&format!("{port}/link_layer"), layer)
            .write(&format!("{port}/state"), if active { "4: ACTIVE" } else { "1: DOWN" })
            .write(&format!("{port}/phys_state"), if active { "5: LinkUp" } else { "2: Polling" })
            .write(&format!("{port}/rate"), "100 Gb/sec (4X EDR)")
            .write(&format!("{port}/lid"), "0x1a");
        for (index, (address, kind)) in gids.iter().enumerate() {
            self.write(&format!("{port}/gids/{index}"), address);
            if !kind.is_empty() {
                self.write(&format!("{port}/gid_attrs/types/{index}"), kind)
                    .write(&format!("{port}/gid_attrs/ndevs/{index}"), "eth0");
            }
        }
        self
    }

    fn infiniband(&self, name: &str, active: bool) -> &Self {
        self.port(name, "InfiniBand", active, &[("fe80::2:c903:0:1", ""), ("fe80::", "")])
    }

    fn roce(&self, name: &str, active: bool, ip: &str) -> &Self {
        let mapped = format!("::ffff:{ip}");
        self.port(
            name,
            "Ethernet",
            active,
            &[("fe80::1", V1), ("fe80::1", V2), (&mapped, V1), (&mapped, V2)],
        )
    }

    /// For a rank on core 0, under `NAME=value` words.
    fn verdicts(&self, settings: &str) -> Vec<Verdict> {
        choose(Port::all_under(self.0.path()), &options(settings).unwrap(), &[0])
    }

    fn taken(&self, settings: &str) -> String {
        let names: Vec<_> = self.offer(settings).into_iter().map(|end| end.name).collect();
        names.join(" ")
    }

    fn offer(&self, settings: &str) -> Vec<Endpoint> {
        offer(self.verdicts(settings))
    }
}

fn offer(verdicts: Vec<Verdict>) -> Vec<Endpoint> {
    let endpoint = |Verdict { port, gids, is_near }| {
        let (name, Port { layer, mbits_s, lid, .. }) = (port.name(), port);
        let (needs_gid, mtu_bytes, message_bytes) = (false, 4096, 1 << 30);
        Some(Endpoint {
            name,
            layer,
            mbits_s,
            is_near,
            lid,
            needs_gid,
            mtu_bytes,
            message_bytes,
            gids: gids.ok()?,
        })
    };
    verdicts.into_iter().filter_map(endpoint).collect()
}

fn options(settings: &str) -> Result<Options, String> {
    let look_up = |name: &str| {
        settings
            .split(' ')
            .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
    };
    Options::read(&look_up, Some(Duration::from_secs(30)))
}

fn route(near: &[Endpoint], far: &[Endpoint]) -> Route {
    Route::between(matched_pairs(near, far)[0].ends(near, far).unwrap())
}

fn names(pairs: &[Pair], near: &[Endpoint], far: &[Endpoint]) -> Vec<String> {
    pairs
        .iter()
        .map(|pair| format!("{}-{}", near[pair.near.0].name, far[pair.far.0].name))
        .collect()
}

#[test]
fn each_filter_has_its_owners_grammar() {
    let machine = Machine::new();
    for name in ["mlx5_10:1", "mlx5_0:2", "mlx5_0:1", "mlx5_1:1"] {
        machine.infiniband(name, true);
    }
    let all = "mlx5_0:1 mlx5_0:2 mlx5_1:1 mlx5_10:1";
    for (settings, taken) in [
        ("", all),
        ("NCCL_IB_HCA=", all),
        ("NCCL_IB_HCA=mlx5", all),
        ("NCCL_IB_HCA=mlx5_1", "mlx5_1:1 mlx5_10:1"),
        ("NCCL_IB_HCA=mlx5_1:1", "mlx5_1:1 mlx5_10:1"),
        ("NCCL_IB_HCA==mlx5_1", "mlx5_1:1"),
        ("NCCL_IB_HCA==mlx5_0:2,mlx5_1", "mlx5_0:2 mlx5_1:1"),
        ("NCCL_IB_HCA=^mlx5_1", "mlx5_0:1 mlx5_0:2"),
        ("NCCL_IB_HCA=^=mlx5_1", "mlx5_0:1 mlx5_0:2 mlx5_10:1"),
        ("NCCL_IB_HCA=^=mlx5_0:1", "mlx5_0:2 mlx5_1:1 mlx5_10:1"),
        ("NCCL_IB_HCA==mlx5_0::0:1", "mlx5_0:1 mlx5_0:2"),
        ("NCCL_IB_HCA=^", ""),
        ("NCCL_IB_HCA=mlx4", ""),
        ("NCCL_IB_DISABLE=1", ""),
        ("NCCL_IB_DISABLE=0", all),
        ("btl_openib_if_include=mlx5_1", "mlx5_1:1"),
        ("btl_openib_if_include=mlx5_0", "mlx5_0:1 mlx5_0:2"),
        ("btl_openib_if_include=mlx5_0:2", "mlx5_0:2"),
        ("btl_openib_if_include=mlx5", ""),
        ("btl_openib_if_exclude=mlx5_1,mlx5_0:1", "mlx5_0:2 mlx5_10:1"),
        ("btl=^openib", all),
        ("NCCL_IB_HCA=mlx5_1 btl_openib_if_exclude=mlx5_10", "mlx5_1:1"),
        ("NCCL_IB_HCA==mlx5_1 btl_openib_if_include=mlx5_0", "mlx5_1:1"),
        ("HALAY_HCA=mlx5_1 NCCL_IB_HCA=mlx5_0", "mlx5_1:1"),
        ("HALAY_HCA=mlx5_10,mlx5_0:2,", "mlx5_10:1 mlx5_0:2"),
        ("HALAY_HCA=mlx5_1*,^mlx5_1", "mlx5_10:1"),
        ("HALAY_HCA=^mlx5_0", "mlx5_1:1 mlx5_10:1"),
    ] {
        assert_eq!(machine.taken(settings), taken, "{settings}");
    }
}

#[test]
fn each_gid_table_gives_the_address_that_routers_pass() {
    let link_local = [("fe80::1", V1), ("fe80::1", V2)];
    let first = [("::ffff:10.0.0.5", V1), ("::ffff:10.0.0.5", V2)];
    let second = [("::ffff:10.1.0.5", V1), ("::ffff:10.1.0.5", V2)];
    let global = [("fd00::5", V1), ("fd00::5", V2)];
    let (hole, withheld) = ([("::", ""); 2], [("::ffff:10.0.0.5", ""), ("::ffff:10.0.0.5", V2)]);
    for (table, settings, index) in [
        (vec![link_local, first], "", 3),
        (vec![link_local, first, second], "", 3),
        (vec![link_local, first, second], "NCCL_IB_ADDR_RANGE=10.1.0.0/16", 5),
        // NCCL takes index 0 here, which no router passes.
        (vec![link_local, global], "", 3),
        (vec![link_local, global], "NCCL_IB_ADDR_FAMILY=AF_INET6", 3),
        (vec![link_local, global, first], "", 5),
        (vec![link_local, first], "NCCL_IB_ROCE_VERSION_NUM=1", 2),
        (vec![link_local, first], "NCCL_IB_GID_INDEX=0", 0),
        (vec![link_local, first], "NCCL_IB_GID_INDEX=-1", 3),
        (vec![link_local, hole, hole, first], "", 7),
        (vec![hole, withheld], "", 3),
        (vec![link_local], "", 1),
    ] {
        let machine = Machine::new();
        machine.port("mlx5_0:1", "Ethernet", true, &table.concat());
        let offer = machine.offer(settings);
        assert_eq!(route(&offer, &offer).gids.unwrap().0, index, "{table:?} {settings}");
    }
}

#[test]
fn a_forced_index_that_is_empty_prints_the_table() {
    let machine = Machine::new();
    let why = machine
        .roce("mlx5_0:1", true, "10.0.0.5")
        .verdicts("NCCL_IB_GID_INDEX=7")
        .remove(0)
        .gids
        .unwrap_err();
    assert!(
        why.contains("NCCL_IB_GID_INDEX=7") && why.contains("3 = 10.0.0.5 (v2, eth0)"),
        "{why}"
    );
}

#[test]
fn a_two_port_infiniband_card_with_port_2_down_is_addressed_by_lid_on_port_1() {
    let machine = Machine::new();
    machine.infiniband("mlx4_0:1", true).infiniband("mlx4_0:2", false);
    assert_eq!(machine.verdicts("")[1].gids, Err("it is DOWN (Polling)".into()));
    let near = machine.offer("NCCL_IB_GID_INDEX=3");
    let mut far = near.clone();
    (far[0].lid, far[0].mtu_bytes) = (7, 2048);
    assert_eq!(machine.taken(""), "mlx4_0:1");
    assert_eq!(route(&near, &far), Route { lid: 7, gids: None, mtu_bytes: 2048 });
    assert_eq!(route(&far, &near), Route { lid: 0x1a, gids: None, mtu_bytes: 2048 });
    far[0].needs_gid = true;
    assert_eq!(route(&near, &far).gids, Some((0, far[0].gids[0].address)));
}

#[test]
fn another_infiniband_subnet_is_reached_by_its_floating_lid() {
    let [near, far] = ["fec0:0:c001:1::9", "fec0:0:c002:2::8"].map(|routable| {
        Machine::new()
            .port("mlx5_0:1", "InfiniBand", true, &[("fe80::1", ""), (routable, "")])
            .offer("")
    });
    let gids = Some((1, "fec0:0:c002:2::8".parse().unwrap()));
    assert_eq!(route(&near, &far), Route { lid: 0xc002, gids, mtu_bytes: 4096 });
}

#[test]
fn of_18_roce_functions_the_four_active_ones_pair_by_subnet_and_are_dealt_out() {
    let [(machine, near), (_, far)] =
        [(1, [1, 2, 4, 5]), (2, [5, 4, 2, 1])].map(|(host, subnets)| {
            let machine = Machine::new();
            for function in 0..18 {
                let place = [1, 2, 4, 5].iter().position(|&active| active == function);
                let ip = format!("10.{}.0.{host}", place.map_or(99, |place| subnets[place]));
                machine.roce(&format!("mlx5_{function}:1"), place.is_some(), &ip);
            }
            let offer = machine.offer("");
            (machine, offer)
        });
    assert_eq!(machine.taken(""), "mlx5_1:1 mlx5_2:1 mlx5_4:1 mlx5_5:1");
    assert_eq!(machine.taken("HALAY_HCA=10.4.0.0/16,10.1.0.1"), "mlx5_4:1 mlx5_1:1");
    let matched = matched_pairs(&near, &far);
    let all = ["mlx5_1:1-mlx5_5:1", "mlx5_2:1-mlx5_4:1", "mlx5_4:1-mlx5_2:1", "mlx5_5:1-mlx5_1:1"];
    let rails =
        |on_host| names(&rails_among(matched.clone(), (&near, &far), false, on_host), &near, &far);
    assert_eq!(rails((0, 1)), all);
    assert_eq!([rails((0, 2)), rails((1, 2))], [&all[..2], &all[2..]]);
    assert_eq!(rails((6, 8)), all[2..3]);

    fs::create_dir(machine.0.path().join("mlx5_4/device")).unwrap();
    symlink("../0000:3b:00.0", machine.0.path().join("mlx5_4/device/physfn")).unwrap();
    assert_eq!(machine.verdicts("")[2].port.virtual_function_of.as_deref(), Some("0000:3b:00.0"));
}

#[test]
fn fast_ports_come_first_and_then_near_ones() {
    let machine = Machine::new();
    for (device, cores) in [("a", "0-3"), ("b", "4-7,12"), ("c", "0-3,8"), ("d", "0-3")] {
        machine
            .infiniband(&format!("{device}:1"), true)
            .write(&format!("{device}/device/local_cpulist"), cores);
    }
    machine.write("a/ports/1/rate", "2.5 Gb/sec (1X SDR)").write("d/node_type", "4: RNIC");
    assert_eq!(machine.taken(""), "c:1 b:1 a:1");
    for (settings, expected) in
        [("", "c:1-c:1"), ("HALAY_HCA=a,b", "a:1-a:1"), ("HALAY_HCA=b,c", "b:1-b:1 c:1-c:1")]
    {
        let (offer, ordered) = (machine.offer(settings), options(settings).unwrap().is_ordered());
        let rails = rails_among(matched_pairs(&offer, &offer), (&offer, &offer), ordered, (0, 1));
        assert_eq!(names(&rails, &offer, &offer).join(" "), expected);
    }
}

#[test]
fn ranks_that_alternate_between_sockets_use_every_card() {
    let machine = Machine::new();
    for card in 0..8 {
        let cores = ["0-3", "4-7"][card / 4];
        machine
            .infiniband(&format!("mlx5_{card}:1"), true)
            .write(&format!("mlx5_{card}/device/local_cpulist"), cores);
    }
    for ranks in [2, 4, 8] {
        let cores = Vec::from_iter((0..ranks).map(|rank| vec![rank % 2 * 4 + rank / 2]));
        let (options, far) = (options("").unwrap(), machine.offer(""));
        let mut used = Vec::new();
        for rank in 0..ranks {
            let verdicts = choose(Port::all_under(machine.0.path()), &options, &cores[rank]);
            let (place, near) =
                (place_among_sharers(&verdicts, &options, &cores, rank), offer(verdicts));
            for rail in rails_among(matched_pairs(&near, &far), (&near, &far), false, place) {
                assert!(near[rail.near.0].is_near);
                used.push(near[rail.near.0].name.clone());
            }
        }
        used.sort();
        assert_eq!(used.join(" "), machine.taken(""), "{ranks} ranks");
    }
}

#[test]
fn a_port_has_its_own_partition_and_traffic_class_unless_the_user_gives_one() {
    let machine = Machine::new();
    machine.infiniband("a:1", true).infiniband("b:1", true);
    machine.roce("c:1", true, "10.0.0.1").roce("d:1", true, "10.0.0.2");
    for (device, keys) in
        [("a", ["0x7fff", "0x8000", "0x8012"]), ("b", ["0x0000", "0x0012", "0x7fff"])]
    {
        for (index, key) in keys.iter().enumerate() {
            machine.write(&format!("{device}/ports/1/pkeys/{index}"), key);
        }
    }
    machine.write("d/tc/1/traffic_class", "Global tclass=162");
    let of_ports = |settings| {
        let summary = |verdict: Verdict| {
            let port = options(settings).unwrap().for_port(&verdict.port);
            (port.partition_index, port.traffic_class, port.split_above_bytes)
        };
        Vec::from_iter(machine.verdicts(settings).into_iter().map(summary))
    };
    assert_eq!(
        of_ports(""),
        [(2, 0, Some(8192)), (1, 0, Some(8192)), (0, 106, None), (0, 162, None)]
    );
    assert_eq!(
        of_ports("NCCL_IB_PKEY=3 NCCL_IB_TC=0 NCCL_IB_ADAPTIVE_ROUTING=0"),
        [(3, 0, None); 4]
    );
    let split = of_ports("NCCL_IB_ADAPTIVE_ROUTING=1 NCCL_IB_AR_THRESHOLD=0x10 NCCL_IB_TC=0x6a");
    assert_eq!(split[3], (0, 106, Some(16)));
}

#[test]
fn infiniband_never_pairs_with_roce_nor_one_version_with_another() {
    let infiniband = Machine::new().infiniband("a:1", true).offer("");
    let roce = |settings| Machine::new().roce("a:1", true, "10.0.0.1").offer(settings);
    assert_eq!(every_pair(&infiniband, &roce("")), []);
    assert_eq!(every_pair(&roce("NCCL_IB_GID_INDEX=2"), &roce("NCCL_IB_GID_INDEX=3")), []);
    assert_eq!(route(&roce(""), &roce("NCCL_IB_GID_INDEX=2")).gids.unwrap().0, 2);
}

#[test]
fn nccls_attributes_are_read_and_bad_ones_are_named() {
    let given = options(
        "NCCL_IB_TIMEOUT=22 NCCL_IB_RETRY_CNT=7 NCCL_IB_SL=3 \
         NCCL_IB_QPS_PER_CONNECTION=4 NCCL_IB_USE_INLINE=0 NCCL_IB_PCI_RELAXED_ORDERING=0",
    );
    let summary = |o: Options| {
        (o.timeout, o.retries, o.service_level, o.queue_pairs, o.inline, o.relaxed_ordering)
    };
    assert_eq!(summary(given.unwrap()), (22, 7, 3, 4, false, false));
    assert_eq!(summary(options("").unwrap()), (19, 6, 0, 1, true, true));
    for bad in [
        "NCCL_IB_SL=16",
        "NCCL_IB_TIMEOUT=x",
        "NCCL_IB_ADDR_FAMILY=4",
        "NCCL_IB_ADDR_RANGE=10.0",
        "HALAY_HCA=^10.0/8",
        "btl_openib_if_include=a btl_openib_if_exclude=b",
    ] {
        assert!(options(bad).unwrap_err().contains(bad.split('=').next().unwrap()), "{bad}");
    }
}

#[test]
fn roce_keeps_to_the_interfaces_that_halay_iface_allows() {
    let machine = Machine::new();
    machine.roce("mlx5_0:1", true, "10.0.0.5").infiniband("mlx5_1:1", true);
    let roce = |settings, interface: &str, address: &str| {
        let mut options = options(settings).unwrap();
        options.confine_roce([(interface.into(), address.parse().unwrap())]);
        let mut verdicts = choose(Port::all_under(machine.0.path()), &options, &[0]);
        verdicts.sort_by_key(|verdict| verdict.port.name());
        assert!(verdicts[1].gids.is_ok());
        verdicts.swap_remove(0).gids.map(|gids| Vec::from_iter(gids.iter().map(|gid| gid.index)))
    };
    assert_eq!(roce("", "eth0", "10.0.0.5"), Ok(vec![3, 2, 1, 0]));
    assert_eq!(roce("", "eth0", "10.9.0.5"), Ok(vec![1, 0]));
    assert_eq!(roce("HALAY_HCA=mlx5_*", "wg0", "10.9.0.5"), Ok(vec![3, 2, 1, 0]));
    for barred in [roce("", "wg0", "10.9.0.5"), roce("NCCL_IB_GID_INDEX=3", "eth0", "10.9.0.5")] {
        assert!(barred.unwrap_err().starts_with("barred by HALAY_IFACE"));
    }
}
