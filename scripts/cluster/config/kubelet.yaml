apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false

# It is to fail rather than change the machine, and to leave the machine's free space out of its decisions.
protectKernelDefaults: true
oomScoreAdj: 0
makeIPTablesUtilChains: false
volumePluginDir: /run/flex
evictionHard: { memory.available: "0%", nodefs.available: "0%", nodefs.inodesFree: "0%", imagefs.available: "0%" }
imageGCHighThresholdPercent: 100

# Nothing answers there, so a look-up fails at once.
clusterDNS: [10.200.0.1]
clusterDomain: cluster.local
resolvConf: ""
maxPods: 200

# Only the API server's side of the node's private network can reach it.
address: 127.0.0.1
authentication: { anonymous: { enabled: true }, webhook: { enabled: false } }
authorization: { mode: AlwaysAllow }
