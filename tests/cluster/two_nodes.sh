#!/bin/bash
# Two nodes, n1 and n2, with real SLURM and sshd. Each has its own name, network and local disk, and a read-only home.
# As on Debian, a node's own name resolves to 127.0.1.1. For SLURM, n1's machine is also the node `aside`.
# Run it as the first process of new namespaces, so that nothing outside can be reached and nothing outlives it.
# It ends when its standard input does.
set -euo pipefail
folder=$1
cd "$folder"
mkdir state home disk

printf '127.0.0.1 localhost\n10.0.0.1 n1\n10.0.0.2 n2\n' >hosts
for node in n1 n2; do sed "s/.* $node$/127.0.1.1 $node/" hosts >"hosts-$node"; done
mount --bind hosts-n1 /etc/hosts
mount -t tmpfs none /run
mkdir /run/munge /run/sshd
mount --bind --read-only home home

hostname n1
ip netns add n2
ip link add cable type veth peer name cable netns n2
ip address add 10.0.0.1/24 dev cable
ip -n n2 address add 10.0.0.2/24 dev cable
for link in lo cable; do
    ip link set "$link" up
    ip -n n2 link set "$link" up
done

# The GPUs are two harmless devices, which is enough for SLURM to hand them out.
printf 'Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n' >gres.conf
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=n1(10.0.0.1)
SlurmUser=root
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/state/%n
SlurmdPidFile=/run/slurmd-%n.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/slurmd-%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
LaunchParameters=use_interactive_step
KillOnBadExit=1
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=DEFAULT CPUs=8 RealMemory=64000 Gres=gpu:2
NodeName=n[1-2] NodeAddr=10.0.0.[1-2]
NodeName=aside NodeAddr=10.0.0.1 Port=6820
PartitionName=aside Nodes=aside
PartitionName=batch Nodes=n[1-2] Default=YES
PartitionName=gentle Nodes=n[1-2] GraceTime=20
PartitionName=urgent Nodes=n[1-2] PriorityTier=2
END

mungekey --keyfile=munge.key
munged --force --key-file=munge.key --log-file=munged.log --seed-file=munged.seed
slurmctld

for key in host user; do ssh-keygen -q -t ed25519 -N '' -f "$key.key"; done
echo "n1,n2 $(cat host.key.pub)" >known_hosts
cat >sshd_config <<END
HostKey $folder/host.key
AuthorizedKeysFile $folder/user.key.pub
AuthenticationMethods publickey
StrictModes no
UsePAM yes
PidFile none
SetEnv OMP_NUM_THREADS=1 HOME=$folder/home
END
printf 'IdentityFile %s\nIdentitiesOnly yes\nUserKnownHostsFile %s\n' "$folder/user.key" "$folder/known_hosts" >ssh_config
mount --bind ssh_config /etc/ssh/ssh_config

# shellcheck disable=SC2016
boot='hostname "$0" && mount --bind "hosts-$0" /etc/hosts && mount -t tmpfs none disk &&
    slurmd -N "$0" && /usr/sbin/sshd -f "$PWD/sshd_config"'
slurmd -N aside
unshare --uts --mount sh -c "$boot" n1
nsenter --net=/run/netns/n2 unshare --uts --mount sh -c "$boot" n2

until [[ $(sinfo --noheader --partition=batch --format='%t %D') == 'idle 2' ]]; do sleep 0.2; done
echo ready
cat >/dev/null
