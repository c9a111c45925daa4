import { KeyshardError } from '../errors';
import type { StoredKey } from '../layout/stored-key';
import { perDatabase } from '../redis/client-state';
import type { Connection } from '../redis/connection';
import { unlessBlocked } from '../redis/failures';
import { type Info, infoOfPrimaries, type PrimaryInfo, readConfig, replicaOffsets } from '../redis/nodes';
import { defineScript } from '../redis/script';

const WAIT_MS = 2000;

/**
 * Makes a write that leaves nothing behind. WAIT covers only what came before its own connection's last write.
 * KEYS: 1 a scratch key.  ARGV: none.
 * Reply: nil.
 */
const emptyWrite = defineScript('frees', `redis.call('SET', KEYS[1], '') redis.call('DEL', KEYS[1])`);

/** The connection that all of a client's barriers wait on, and how many of them are open. */
const sharedOf = perDatabase((): { connection?: Connection; users: number } => ({ users: 0 }));

/** Whether a primary syncs an append-only file. Where CONFIG is blocked, that cannot be known. */
type Syncing = 'yes' | 'no' | 'perhaps';

/** Changes when a server restarts or fails over. */
function identity(info: Info | undefined): string {
  return `${info?.run_id} ${info?.role}`;
}

function failed(reason: string): KeyshardError {
  return new KeyshardError('UNAVAILABLE', `A replication barrier failed: ${reason}.`);
}

export interface BarrierOptions {
  /** Is called, at most once, if a blocked command keeps the barrier from waiting. */
  readonly onNotice?: (notice: string) => void;
  /** The barrier waits for nothing. */
  readonly isWaived?: boolean | undefined;
}

/**
 * Waits until the replicas have a step of a move. If a failover lost the step, data from before the move could go too.
 * WAIT blocks its connection, so a client's barriers get one of their own.
 */
export class Barrier {
  private own: Connection | undefined;
  private hasGivenUpOnSync = false;
  private hasWarned = false;
  private countsStandbys = false;
  /**
   * The most replicas that each server has had. A replica that drops out still counts. Otherwise a primary that is cut
   * off from all its replicas would pass the barrier at once.
   */
  private readonly replicasSeen = new Map<string, number>();

  constructor(
    private readonly key: StoredKey,
    private readonly options: BarrierOptions = {},
  ) {}

  /** A barrier that waits for nothing, for steps that a failover may lose without harm. */
  static waived(key: StoredKey): Barrier {
    return new Barrier(key, { isWaived: true });
  }

  /** Also waits for replicas whose link is down, as long as the cluster could still promote them. */
  countingStandbys(): this {
    this.countsStandbys = true;
    return this;
  }

  /** Runs `step`, then waits until all that it read or wrote is on every replica of the same primaries. */
  async after<Result>(step: () => Promise<Result>): Promise<Result> {
    if (this.options.isWaived) return step();
    const nodes = await infoOfPrimaries(this.key.connection);
    const result = await step();
    await Promise.all(nodes.map((node) => this.pass(node)));
    return result;
  }

  close(): void {
    if (!this.own) return;
    const shared = sharedOf(this.key.connection);
    this.own = undefined;
    shared.users--;
    if (shared.users === 0) shared.connection!.close();
  }

  private joinShared(): Connection {
    const shared = sharedOf(this.key.connection);
    if (shared.users === 0) shared.connection = this.key.connection.duplicate();
    shared.users++;
    return shared.connection!;
  }

  private async pass(node: PrimaryInfo): Promise<void> {
    const { address, info } = node;
    if (!info) {
      this.warn('INFO');
      return;
    }
    const server = identity(info);
    const standbys = this.countsStandbys ? (node.standbys ?? 0) : 0;
    const replicas = Math.max(this.replicasSeen.get(server) ?? 0, standbys, replicaOffsets(info).length);
    this.replicasSeen.set(server, replicas);

    let connection = this.key.connection;
    const syncing = await this.syncingOf(node, info);
    if (replicas > 0 || syncing !== 'no') {
      this.own ??= this.joinShared();
      connection = this.own;
      await this.waitFor(connection, node, replicas, syncing);
    }
    const nodesAfter = await infoOfPrimaries(connection);
    const infoAfter = nodesAfter.find((other) => other.address === address)?.info;
    if (identity(infoAfter) !== server) throw failed(`${address} restarted or failed over`);
  }

  private async syncingOf(node: PrimaryInfo, info: Info): Promise<Syncing> {
    if (info.aof_enabled !== '1' || this.hasGivenUpOnSync) return 'no';
    const setting = await readConfig(this.key.connection, node, 'appendfsync');
    if (setting === undefined) return 'perhaps';
    // Under `appendfsync no`, WAITAOF would wait for a sync that Redis never asks for.
    return setting === 'no' ? 'no' : 'yes';
  }

  private async waitFor(
    connection: Connection,
    node: PrimaryInfo,
    replicas: number,
    syncing: Syncing,
  ): Promise<void> {
    const scratchKey = this.key.names.companion('barrier', node.slot);
    // After a reconnect WAIT would have no write of its own to wait for, so a new socket means a repeat.
    let socketsBefore: number;
    do {
      socketsBefore = connection.socketsSeen;
      await connection.run(emptyWrite, node.slot, [scratchKey]);
      if (replicas > 0) await this.waitForReplicas(connection, node, replicas);
      if (syncing !== 'no') await this.waitForSync(connection, node, syncing);
    } while (socketsBefore !== connection.socketsSeen);
  }

  private async waitForReplicas(connection: Connection, node: PrimaryInfo, replicas: number): Promise<void> {
    const acknowledged = await unlessBlocked(connection.send<number>(node, 'WAIT', [replicas, WAIT_MS]));
    if (acknowledged === undefined) {
      this.warn('WAIT');
    } else if (acknowledged < replicas) {
      throw failed(
        `only ${acknowledged} of ${replicas} replicas of ${node.address} answered. Fix or remove the others; a move can go back without them by ${this.key.command('abort', '--ignore-replicas')}`,
      );
    }
  }

  private async waitForSync(connection: Connection, node: PrimaryInfo, syncing: Syncing): Promise<void> {
    // Servers before 7.2 have no WAITAOF.
    const synced = await unlessBlocked(connection.send<number[]>(node, 'WAITAOF', [1, 0, WAIT_MS]));
    if (!synced || Number(synced[0]) >= 1) return;
    if (syncing === 'yes') throw failed(`${node.address} did not sync its append-only file`);
    // The setting could not be read, and the server turns out not to sync.
    this.hasGivenUpOnSync = true;
  }

  private warn(command: string): void {
    if (!this.hasWarned) {
      this.options.onNotice?.(
        `${command} is blocked, so the move cannot wait for replicas. A failover during it may lose old data.`,
      );
    }
    this.hasWarned = true;
  }
}
