use super::*;

fn read(text: &str) -> String {
    let hosts = Host::parse_list(text).unwrap_or_else(|error| panic!("{text:?}: {error}"));
    hosts.iter().map(|host| format!("{}:{}", host.name, host.slots)).collect::<Vec<_>>().join(" ")
}

#[test]
fn every_peers_way_to_write_two_hosts() {
    for text in [
        "a:2,b",
        "a:2, b:1,",
        "a,b,A",
        "a slots=2\nb slots=1\n",
        "# rack 4\r\n\r\na\tSLOTS = 2 max_slots=8 # new\r\nb,\r\n",
        "a max-slots=2\nb",
        "a:2 ifhn=10.0.0.1 binding=user:0\nb: 1",
        "a\na\nb\n",
        "\"a\";\"2\"\nb;1.0\n",
    ] {
        assert_eq!(read(text), "a:2 b:1", "{text:?}");
    }
}

#[test]
fn slurm_ranges_keep_their_zeros_and_multiply() {
    assert_eq!(read("n[01-03,7],gpu_5:2"), "n01:1 n02:1 n03:1 n7:1 gpu_5:2");
    assert_eq!(read("r[1-2]n[9-10].x slots=4"), "r1n9.x:4 r1n10.x:4 r2n9.x:4 r2n10.x:4");
}

#[test]
fn addresses_of_both_families() {
    assert_eq!(
        read("10.0.0.[1-2]:2,fd77::1,[fd77::2]:3"),
        "10.0.0.1:2 10.0.0.2:2 fd77::1:1 fd77::2:3"
    );
}

#[test]
fn each_host_has_its_own_login() {
    let hosts =
        Host::parse_list("ann@a:2 port=2201, a user=bo port=2202 key='my keys/#1'").unwrap();
    let logins = hosts.iter().map(|host| (host.user.as_deref(), host.port, host.key.as_deref()));
    let expected = [(Some("ann"), Some(2201), None), (Some("bo"), Some(2202), Some("my keys/#1"))];
    assert!(logins.eq(expected), "{hosts:?}");
}

#[test]
fn the_commas_of_a_gpu_list_separate_no_hosts() {
    let text =
        "a gpus=5,6 slots=2, b GPUS = \"0-1,GPU-0123abcd\",10.0.0.1 gpus=7,GPU-01,a gpus=6,0";
    assert_eq!(read(text), "a:3 b:1 10.0.0.1:1 GPU-01:1");
    let lists = Host::parse_list(text).unwrap().into_iter().map(|host| host.gpus.join(" "));
    assert!(lists.eq(["5 6 0", "0 1 GPU-0123abcd", "7", ""]));
}

#[test]
fn a_discovery_script_may_print_nothing_and_its_repeats_collapse() {
    let slots =
        |text| Vec::from_iter(Host::parse_discovered(text, 4).unwrap().iter().map(Host::slots));
    assert_eq!(slots("a\nb:2\nA\nb:2\n"), [4, 2]);
    assert_eq!(slots("\n"), [0; 0]);
}

#[test]
fn mistakes_are_refused_with_their_line() {
    for (line, hint) in [
        ("b slots=two", "\"slots=two\": slots are a number"),
        ("b:-1", "slots are a number"),
        ("b:2 slots=4", "twice"),
        ("b slot=2", "the fields are"),
        ("b gpus=two", "GPUs are numbers"),
        ("b gpus=1,0-2", "GPU 1 is listed twice"),
        ("b port=0", "1 to 65535"),
        ("b:2201:4", "port=N"),
        ("slots=2", "a host must come first"),
        ("Our four hosts", "# starts a comment"),
        ("host,slots", "a heading"),
        ("-v", "NAME"),
        ("b$HOME", "NAME"),
        ("-v@b", "user name"),
        ("n[1-4", "closing ]"),
        ("n[4-1]", "rising"),
        ("n[0-4000000000]", "over 65536"),
        ("n[1-300][1-300]", "over 65536"),
        ("n[1-60000],m[1-60000]", "at most 65536"),
    ] {
        let error = Host::parse_list(&format!("a\n{line}\n")).unwrap_err().to_string();
        assert!(error.starts_with("line 2: ") && error.contains(hint), "{line}: {error}");
    }
    assert!(Host::parse_list("# nothing\na:0").unwrap_err().to_string().contains("no host"));
}

#[test]
fn this_host_needs_no_login_unless_it_is_given_one() {
    let names = ["localhost", "a.lab", "a"].map(String::from);
    let own = OwnNames { names, addresses: vec!["10.0.0.1".parse().unwrap()] };
    let is_own = |text| Host::parse_list(text).unwrap()[0].is_one_of(&own);
    assert!(["A", "a.lab", "localhost", "127.0.1.1", "10.0.0.1"].into_iter().all(is_own));
    assert!(!["b", "a.elsewhere", "10.0.0.2", "ann@a", "a port=2222"].into_iter().any(is_own));
}
