import { hashField } from '../layout/routing';
import { toBytes } from '../redis/bytes';

const ROWS = 2;
const WIDTH = 4096;
const DECAY_BASE = 1.08;
const DECAY_CHANCE = Float64Array.from({ length: 256 }, (_, count) => DECAY_BASE ** -count);

/**
 * The most frequent ids of a stream, in fixed memory: the HeavyKeeper sketch of Gong et al. (2018). A bucket
 * counts one id. Another id wears that count down with a chance that falls as it grows, so rare ids pass through.
 */
export class HeavyKeeper {
  private readonly fingerprints = new Uint32Array(ROWS * WIDTH);
  private readonly counts = new Uint32Array(ROWS * WIDTH);
  /** The `size` most frequent ids so far, with their counts. */
  private readonly leaders = new Map<string, number>();
  /** The lowest count among the leaders when they were last compared. An estimate up to this cannot displace one. */
  private countToLead = 0;

  constructor(private readonly size: number) {}

  add(id: string, weight = 1): void {
    const fingerprint = hashField(toBytes(id));
    let estimate = 0;
    for (let row = 0; row < ROWS; row++) {
      const bucket = row * WIDTH + ((fingerprint >>> (row * 16)) % WIDTH);
      let left = weight;
      while (this.fingerprints[bucket] !== fingerprint && left > 0) {
        const count = this.counts[bucket]!;
        if (count === 0) this.fingerprints[bucket] = fingerprint;
        else left = this.wearDown(bucket, count, left);
      }
      if (this.fingerprints[bucket] === fingerprint) {
        this.counts[bucket]! += left;
        estimate = Math.max(estimate, this.counts[bucket]!);
      }
    }
    this.rank(id, weight, estimate);
  }

  /** The leaders with their counts, most frequent first. Counting starts afresh. */
  take(): [id: string, count: number][] {
    const top = [...this.leaders].sort((a, b) => b[1] - a[1]);
    this.leaders.clear();
    this.counts.fill(0);
    this.countToLead = 0;
    return top;
  }

  /** Each unit of `weight` is one try at lowering the bucket's count by one. Gives the weight left after a success. */
  private wearDown(bucket: number, count: number, weight: number): number {
    const chance = DECAY_CHANCE[count] ?? 0;
    // The number of tries up to the first success is geometric, so it is drawn at once. If `chance` is 0, `tries` is
    // Infinity or NaN, and the comparison below is false.
    const tries = Math.floor(Math.log(1 - Math.random()) / Math.log1p(-chance)) + 1;
    const succeeds = tries <= weight;
    if (!succeeds) return 0;
    this.counts[bucket] = count - 1;
    // The try that empties a bucket also claims it.
    return count === 1 ? weight - tries + 1 : weight - tries;
  }

  private rank(id: string, weight: number, estimate: number): void {
    const { leaders } = this;
    const known = leaders.get(id);
    if (known !== undefined) leaders.set(id, known + weight);
    else if (leaders.size < this.size) leaders.set(id, Math.max(estimate, weight));
    else if (estimate > this.countToLead) this.challengeLastLeader(id, estimate);
  }

  private challengeLastLeader(id: string, estimate: number): void {
    const [lastId, lowestCount] = [...this.leaders].reduce((a, b) => (b[1] < a[1] ? b : a));
    this.countToLead = lowestCount;
    if (estimate <= lowestCount) return;
    this.leaders.delete(lastId);
    this.leaders.set(id, estimate);
  }
}
