import { listerOf } from '../../protocol/collector/collector';
import type { KeyNames } from '../../layout/names';
import type { Connection } from '../../redis/connection';
import { outcomeUnknown } from '../../redis/failures';
import { sharingNextRun } from '../../redis/shared-runs';
import { observed } from '../values';
import { absenceOf } from './absence';
import { Adding } from './adding';
import { type Bucket, bucketsOf } from './buckets';
import { Outdated } from './failures';
import { counterSubject, type CounterState, isDueForConversion, nextDuty, readState } from './state';
import { Taking } from './taking';
import { tally } from './tally';

const stateReads = sharingNextRun<CounterState>();

/** The state at some time after this call. One client's concurrent calls share the read. */
export function freshState(connection: Connection, names: KeyNames): Promise<CounterState> {
  return stateReads(connection, names.key, async () => {
    const state = await absenceOf(connection).watching(names.slot, readState(connection, names));
    const { record, hasEnded, deadline } = state;
    // A counter's TTL is set by a raw command, so the collector's index learns of it only from a read like this one.
    if (record && !hasEnded) {
      const sighting = { life: record.id ?? '', deadline: nextDuty(record, deadline) };
      void listerOf(connection).noteAlive(counterSubject(names), sighting);
    }
    return state;
  });
}

/** One life of a counter with several buckets. A call throws Outdated if the life was over before it. */
export class SpreadCounter {
  private readonly buckets: Bucket[];
  private readonly adding: Adding;
  private readonly taking: Taking;

  /** `state` has a `life`. It is replaced by each later reading. */
  constructor(
    private readonly connection: Connection,
    private readonly names: KeyNames,
    private state: CounterState,
  ) {
    this.buckets = bucketsOf(names, state.life!);
    this.adding = new Adding(connection, names, state, this.buckets);
    this.taking = new Taking(connection, names, this.buckets);
  }

  /** False once this client has seen the life end, or its deadline pass. */
  get mayLast(): boolean {
    return this.state.life !== undefined && performance.now() < this.state.expiresAt;
  }

  /**
   * Whether a call may use this object as it is, and check the state alongside. If not, the counter has to be loaded
   * first.
   */
  get isCurrent(): boolean {
    const { life } = this.state;
    return this.mayLast && life?.id !== undefined && !isDueForConversion(life);
  }

  /**
   * Takes note of a newer state. False if its record is not that of this life in this form, and then this object counts
   * as ended.
   */
  follow(state: CounterState): boolean {
    const isSame = state.life !== undefined && state.stored === this.state.stored;
    if (isSame) this.state = state;
    else this.end();
    return isSame;
  }

  /** Takes note that the life is over. */
  end(): void {
    this.state = { ...this.state, life: undefined };
  }

  add(amount: number): Promise<void> {
    return this.adding.add(amount);
  }

  /** The count, which may be past the largest safe integer. */
  async total(): Promise<number> {
    const { total } = await tally(this.connection, this.names, this.buckets);
    await this.assertLasts();
    return total;
  }

  /**
   * A bucket does not know that its life has ended, so the state is read beside the take. If the stock turns out to be
   * of an ended life, the take does not count, and is made again.
   */
  async take(amount: number): Promise<boolean> {
    const { connection, names } = this;
    const absence = absenceOf(connection);
    // The take may fail first, and then nobody waits for the reading.
    const reading = absence.isSilent(names.slot) ? undefined : observed(this.read());
    const isTaken = await this.taking.take(amount);
    if (!isTaken) {
      await this.assertLasts();
      return false;
    }
    let state = reading && (await absence.unlessSilent(names.slot, reading));
    if (!state) {
      // The key's node has not answered. The take counts anyway, unless the key may have expired or the life is known
      // to be over. In that case the answer has to be waited for.
      if (this.mayLast) return true;
      try {
        state = await (reading ?? this.read());
      } catch (error) {
        throw outcomeUnknown(names.key, error);
      }
    }
    if (state.life?.id !== this.buckets[0]!.lifeId) throw new Outdated();
    return true;
  }

  /** Confirms a total or a "sold out", which would be too low if the buckets had been freed meanwhile. */
  private async assertLasts(): Promise<void> {
    const state = await freshState(this.connection, this.names);
    if (!this.follow(state)) throw new Outdated();
  }

  private async read(): Promise<CounterState> {
    const state = await freshState(this.connection, this.names);
    this.follow(state);
    return state;
  }
}
