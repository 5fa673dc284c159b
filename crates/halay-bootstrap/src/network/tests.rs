//! Each peer's filter against described hosts. Loopback is never offered, so it is in no result.

use super::*;

const NCCL_HOST: &str = "lo=127.0.0.1/8 lo=::1/128 eth0=10.0.0.5/24 eth1=10.0.1.5/24 eth10=10.0.10.5/24 \
                         ib0=192.168.0.5/24 docker0=172.17.0.1/16";
const MPI_HOST: &str =
    "lo=127.0.0.1/8 eth1=10.0.1.5/24 eth10=10.0.10.5/24 ib0=192.168.0.5/24 docker0=172.17.0.1/16";
/// Keeps the files of the machine that runs the tests out of them.
const NO_FILES: &str = "OMPI_MCA_mca_base_param_files=/dev/null";

fn choose(
    host: &str,
    settings: &str,
    filter: Option<(&str, &str)>,
) -> Result<(Network, Vec<String>), String> {
    let mut environment = Environment::of(&format!("{NO_FILES} {settings}"));
    environment.0.extend(filter.map(|(name, value)| (name.into(), value.into())));
    Network::choose(Interface::list(host), &environment)
}

fn names(network: &Network) -> String {
    network.allowed.iter().map(|interface| interface.name.as_str()).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_rows(host: &str, name: &str, rows: &[(&str, &str)]) {
    for &(value, expected) in rows {
        let chosen = choose(host, "", Some((name, value)))
            .map_or("error".into(), |(network, _)| names(&network));
        assert_eq!(chosen, expected, "{name}={value}");
    }
}

#[test]
fn with_no_filter_infiniband_comes_first_and_bridges_last() {
    for (host, expected) in [
        (NCCL_HOST, "ib0 eth0 eth1 eth10 docker0"),
        (MPI_HOST, "ib0 eth1 eth10 docker0"),
        (
            "lo=127.0.0.1/8 docker0=172.17.0.1/16 virbr0=192.168.122.1/24 eth0=10.0.0.5/24",
            "eth0 docker0 virbr0",
        ),
        ("lo=127.0.0.1/8 docker0=172.17.0.1/16", "docker0"),
        ("lo=127.0.0.1/8 virbr0=192.168.122.1/24", "virbr0"),
    ] {
        let (network, _) = choose(host, "", None).unwrap();
        assert_eq!((names(&network).as_str(), network.filter), (expected, None));
    }
}

#[test]
fn nccl_socket_ifname() {
    let rows = [
        ("eth", "eth0 eth1 eth10"),
        ("eth1", "eth1 eth10"),
        ("=eth1", "eth1"),
        ("=eth0,ib0", "ib0 eth0"),
        ("=ib0,eth0", "ib0 eth0"),
        ("^docker", "ib0 eth0 eth1 eth10"),
        ("^lo,docker", "ib0 eth0 eth1 eth10"),
        ("^=eth1,lo", "ib0 eth0 eth10 docker0"),
        ("eth,^eth1", "eth0 eth1 eth10"),
        ("=eth0,=eth1", "eth0"),
        ("eth0, ib0", "eth0"),
        (",eth0:1,", "eth0"),
        ("e", "ib0 eth0 eth1 eth10 docker0"),
        ("=eth", "error"),
        ("=^eth0", "error"),
        ("10.0.0.0/8", "error"),
        ("^=", "error"),
        ("lo", ""),
    ];
    assert_rows(NCCL_HOST, "NCCL_SOCKET_IFNAME", &rows);
}

#[test]
fn nccl_socket_family() {
    let host = "lo=127.0.0.1/8 lo=::1/128 eth0=10.0.0.5/24 eth1=fd00::5/64";
    assert_rows(
        host,
        "NCCL_SOCKET_FAMILY",
        &[("AF_INET", "eth0"), ("AF_INET6", "eth1"), ("6", "eth0 eth1")],
    );
    let (network, _) =
        choose(host, "NCCL_SOCKET_IFNAME=lo NCCL_SOCKET_FAMILY=AF_INET6", None).unwrap();
    assert_eq!(names(&network), "");
}

#[test]
fn open_mpi_include_and_exclude() {
    let included = [
        ("eth1", "eth1"),
        ("lo", ""),
        ("10.0.0.0/16", "eth1 eth10"),
        ("ib0,10.0.1.0/24", "ib0 eth1"),
        ("10.0.1.99/24", "eth1"),
        ("eth", "error"),
        ("eth1,bogus", "eth1"),
        ("fd00::/64", "error"),
        ("10.9.0.0/16", "error"),
        ("10.0.1.5", "error"),
        ("^eth1", "error"),
        ("0.0.0.0/0", "ib0 eth1 eth10 docker0"),
        ("10.0.1.5/32", "eth1"),
    ];
    assert_rows(MPI_HOST, "OMPI_MCA_btl_tcp_if_include", &included);
    let excluded = [
        ("eth1", "ib0 docker0"),
        ("lo,docker", "ib0 eth1 eth10"),
        ("bogus", "ib0 eth1 eth10 docker0"),
    ];
    assert_rows(MPI_HOST, "OMPI_MCA_btl_tcp_if_exclude", &excluded);
    let both =
        choose(MPI_HOST, "OMPI_MCA_btl_tcp_if_include=eth1 OMPI_MCA_btl_tcp_if_exclude=lo", None);
    assert!(both.unwrap_err().contains("only one"));
}

#[test]
fn gloo_names() {
    for name in ["GLOO_SOCKET_IFNAME", "HOROVOD_GLOO_IFACE"] {
        assert_rows(
            NCCL_HOST,
            name,
            &[("eth1", "eth1"), ("eth1,ib0", "eth1 ib0"), ("eth", "error"), ("^lo", "error")],
        );
    }
}

#[test]
fn open_mpi_subnets_may_be_ipv6() {
    let host = format!("{MPI_HOST} v6=fd00::5/64");
    assert_rows(&host, "OMPI_MCA_btl_tcp_if_include", &[("fd00::/64", "v6")]);
}

#[test]
fn all_of_an_interface_s_addresses_are_offered() {
    for name in ["NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"] {
        assert_rows("eth0=10.0.0.5/24 eth0=fd00::5/64", name, &[("eth0", "eth0 eth0")]);
    }
}

#[test]
fn halay_iface() {
    let rows = [
        ("eth1", "eth1"),
        ("eth10, ib0 ,eth0,", "eth10 ib0 eth0"),
        ("eth*,^eth1", "eth0 eth10"),
        ("^docker*,^ib?", "eth0 eth1 eth10 v6"),
        ("fd00::/8,10.0.0.0/23,eth0", "v6 eth0 eth1"),
        ("10.0.10.5", "eth10"),
        ("^10.0.0.0/8", "ib0 v6 docker0"),
        ("eth", "error"),
        ("10.0.0.0/33", "error"),
    ];
    assert_rows(&format!("{NCCL_HOST} v6=fd00::5/64"), "HALAY_IFACE", &rows);
}

#[test]
fn a_typo_lists_what_exists() {
    let error = choose("lo=127.0.0.1/8 eno1=10.0.0.5/24", "HALAY_IFACE=en01", None).unwrap_err();
    assert!(
        error.contains("HALAY_IFACE=en01 allows; it has lo (127.0.0.1), eno1 (10.0.0.5)"),
        "{error}"
    );
}

#[test]
fn filters_narrow_each_other_and_a_conflict_says_which_won() {
    let outcome = |settings| {
        let (network, conflicts) = choose(MPI_HOST, settings, None).unwrap();
        (names(&network), conflicts.concat())
    };
    assert_eq!(
        outcome("NCCL_SOCKET_IFNAME=^docker0 OMPI_MCA_btl_tcp_if_include=eth1"),
        ("eth1".into(), "".into())
    );
    assert_eq!(
        outcome("GLOO_SOCKET_IFNAME=eth1 NCCL_SOCKET_IFNAME=ib"),
        (
            "ib0".into(),
            "NCCL_SOCKET_IFNAME=ib wins over GLOO_SOCKET_IFNAME=eth1, which bars ib0 (192.168.0.5)"
                .into()
        )
    );
    let (allowed, conflict) = outcome("HALAY_IFACE=eth1,ib0 NCCL_SOCKET_IFNAME=ib");
    assert!(
        allowed == "eth1 ib0" && conflict.starts_with("HALAY_IFACE=eth1,ib0 wins"),
        "{conflict}"
    );
}

#[test]
fn files_count_as_people_type_them_and_yield_to_the_environment() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().display();
    let chosen = |text: &str, settings: String| {
        std::fs::write(&file, text).unwrap();
        names(&choose(MPI_HOST, &settings, None).unwrap().0)
    };
    for text in [
        "btl_tcp_if_include=eth1",
        "\u{feff}btl_tcp_if_include\t= \"eth1\"  # the fast one\r\n",
        "btl_tcp_if_include = ib0\nBTL_TCP_IF_INCLUDE = eth1\n# btl_tcp_if_include = ib0\n\n",
    ] {
        let listed = format!("OMPI_MCA_mca_base_param_files=/no/such,{path}");
        assert_eq!(chosen(text, listed.clone()), "eth1", "{text:?}");
        assert_eq!(
            chosen(text, format!("{listed} OMPI_MCA_btl_tcp_if_exclude=eth")),
            "ib0 docker0"
        );
    }
    let twice = "NCCL_SOCKET_IFNAME==eth1\nNCCL_SOCKET_IFNAME=ib\n";
    assert_eq!(chosen(twice, format!("NCCL_CONF_FILE={path}")), "eth1");
    assert_eq!(
        chosen(
            "NCCL_SOCKET_IFNAME==eth1\n",
            format!("NCCL_CONF_FILE={path} GLOO_SOCKET_IFNAME=ib0")
        ),
        "ib0"
    );
}

#[test]
fn a_filter_governs_the_dialling_end_too() {
    let source = |settings, target: &str| {
        choose(MPI_HOST, settings, None).unwrap().0.source_for(target.parse().unwrap())
    };
    let eth1 = Ok(Source::From("10.0.1.5".parse().unwrap()));
    assert_eq!(source("", "192.168.0.9"), Ok(Source::Any));
    assert_eq!(source("HALAY_IFACE=ib0,eth1", "10.0.1.9"), eth1);
    assert_eq!(source("HALAY_IFACE=eth1", "10.200.0.9"), eth1);
    assert!(source("HALAY_IFACE=eth1", "192.168.0.9").is_err());
    assert!(source("", "fd00::9").is_err());
}
