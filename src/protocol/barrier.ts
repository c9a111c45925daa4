import { KeyshardError } from '../errors';
import type { StoredKey } from '../layout/stored-key';
import { perDatabase } from '../redis/client-state';
import type { Connection } from '../redis/connection';
import { unlessBlocked } from '../redis/failures';
import { type Info, infoOfPrimaries, type PrimaryInfo, readConfig, replicaOffsets } from '../redis/nodes';
import { defineScript } from '../redis/script';

const WAIT_MS = 2000;

/** WAIT covers only the writes that came before its own connection's last one.  KEYS: a scratch key. */
const mark = defineScript('frees', `redis.call('SET', KEYS[1], '') redis.call('DEL', KEYS[1])`);

const sharedOf = perDatabase((): { connection?: Connection; users: number } => ({ users: 0 }));

function identity(info: Info | undefined): string {
  return `${info?.run_id} ${info?.role}`;
}

function failed(reason: string): KeyshardError {
  return new KeyshardError('UNAVAILABLE', `A replication barrier failed: ${reason}.`);
}

/**
 * Makes steps of a move survive a failover: a lost step could otherwise lose data from before the move.
 * WAIT holds up its connection, so a client's barriers get one of their own.
 */
export class Barrier {
  private own: Connection | undefined;
  private hasGivenUpOnLog = false;
  private hasWarned = false;
  private countsStandbys = false;
  /** A replica that drops out still counts, or a primary that is cut off would pass with none. */
  private readonly replicasSeen = new Map<string, number>();

  constructor(
    private readonly key: StoredKey,
    private readonly onNotice: (notice: string) => void = () => undefined,
    private readonly isWaived = false,
  ) {}

  /** A barrier that waits for nothing, for steps that a failover may lose without harm. */
  static waived(key: StoredKey): Barrier {
    return new Barrier(key, undefined, true);
  }

  /** Also waits for replicas whose link is down, as long as the cluster could still promote them. */
  countingStandbys(): this {
    this.countsStandbys = true;
    return this;
  }

  /** Runs `step`, then waits until all that it read or wrote is on every replica of the same primaries. */
  async after<Result>(step: () => Promise<Result>): Promise<Result> {
    if (this.isWaived) return step();
    const nodes = await infoOfPrimaries(this.key.connection);
    const result = await step();
    await Promise.all(nodes.map((node) => this.pass(node)));
    return result;
  }

  close(): void {
    if (!this.own) return;
    const shared = sharedOf(this.key.connection);
    this.own = undefined;
    if (--shared.users === 0) shared.connection!.close();
  }

  private join(): Connection {
    const shared = sharedOf(this.key.connection);
    if (shared.users++ === 0) shared.connection = this.key.connection.duplicate();
    return shared.connection!;
  }

  private async pass(node: PrimaryInfo): Promise<void> {
    const { address, info } = node;
    if (!info) return this.warn('INFO');
    const server = identity(info);
    const standbys = this.countsStandbys ? (node.standbys ?? 0) : 0;
    const replicas = Math.max(this.replicasSeen.get(server) ?? 0, standbys, replicaOffsets(info).length);
    this.replicasSeen.set(server, replicas);

    let connection = this.key.connection;
    // Under `appendfsync no`, WAITAOF would wait for a sync that Redis never asks for.
    const syncs =
      info.aof_enabled === '1' && !this.hasGivenUpOnLog
        ? await readConfig(connection, node, 'appendfsync')
        : 'no';
    const hasLog = syncs === undefined ? 'perhaps' : syncs !== 'no';
    if (replicas > 0 || hasLog) {
      connection = this.own ??= this.join();
      await this.waitFor(connection, node, replicas, hasLog);
    }
    const after = (await infoOfPrimaries(connection)).find((other) => other.address === address)?.info;
    if (identity(after) !== server) throw failed(`${address} restarted or failed over`);
  }

  private async waitFor(
    connection: Connection,
    node: PrimaryInfo,
    replicas: number,
    hasLog: boolean | 'perhaps',
  ): Promise<void> {
    const { key } = this;
    const { address, slot } = node;
    // After a reconnect WAIT would have no write of its own to wait for, so a new socket means a repeat.
    for (let socketsBefore = -1; socketsBefore !== connection.socketsSeen;) {
      socketsBefore = connection.socketsSeen;
      await connection.run(mark, slot, [key.names.companion('barrier', slot)]);
      if (replicas > 0) {
        const acknowledged = await unlessBlocked(connection.send<number>(node, 'WAIT', [replicas, WAIT_MS]));
        if (acknowledged === undefined) this.warn('WAIT');
        else if (acknowledged < replicas) {
          throw failed(
            `only ${acknowledged} of ${replicas} replicas of ${address} answered. Fix or remove the others; a move can go back without them by ${key.command('abort', '--ignore-replicas')}`,
          );
        }
      }
      if (hasLog) {
        // Servers before 7.2 have no WAITAOF.
        const synced = await unlessBlocked(connection.send<number[]>(node, 'WAITAOF', [1, 0, WAIT_MS]));
        if (!synced || Number(synced[0]) >= 1) continue;
        if (hasLog !== 'perhaps') throw failed(`${address} did not sync its append-only file`);
        // CONFIG is blocked, and the default does not hold here.
        this.hasGivenUpOnLog = true;
      }
    }
  }

  private warn(command: string): void {
    if (!this.hasWarned) {
      this.onNotice(
        `${command} is blocked, so the move cannot wait for replicas. A failover during it may lose old data.`,
      );
    }
    this.hasWarned = true;
  }
}
