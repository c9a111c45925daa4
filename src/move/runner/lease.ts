import { randomBytes } from 'node:crypto';
import { hostname } from 'node:os';
import type { StoredKey } from '../../layout/stored-key';
import { Renewal } from '../../pacing/renewal';
import { type ProgressRecord, renewLease, type Report } from '../../protocol/progress-record';

const RUNNER_LEASE_MS = 3000;
const RENEW_MS = 200;

/** A runner's claim on one move, renewed in the background. Two runners at once would be safe, so it only saves duplicate work. */
export class Lease {
  /** Undefined once the manifest no longer names this move. */
  record: ProgressRecord | undefined;
  private readonly runner = `${hostname()} pid ${process.pid} #${randomBytes(2).toString('hex')}`;
  private readonly renewal = new Renewal(RENEW_MS, () => this.renew());

  constructor(
    private readonly key: StoredKey,
    private readonly moveId: string,
    private readonly report: () => Report | undefined,
  ) {}

  get isOurs(): boolean {
    return this.record?.runner === this.runner;
  }

  async renew(): Promise<void> {
    this.record = await renewLease(this.key, this.moveId, this.runner, RUNNER_LEASE_MS, this.report());
  }

  /** Lets the next runner start at once. */
  async release(): Promise<void> {
    this.renewal.stop();
    await renewLease(this.key, this.moveId, this.runner, 0, this.report()).catch(() => undefined);
  }
}
