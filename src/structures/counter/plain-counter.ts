import type { KeyNames } from '../../layout/names';
import { exactlyOnce } from '../../layout/once';
import type { Bytes } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import type { Script } from '../../redis/script';
import { notACounter, Outdated, tooLarge } from './failures';
import * as scripts from './scripts';

/** A count that is an integer at the user's key. Once it has been spread, every call fails with WRONGTYPE. */
export class PlainCounter {
  constructor(
    private readonly connection: Connection,
    private readonly names: KeyNames,
  ) {}

  async add(amount: number): Promise<void> {
    const fits = await this.change(scripts.addPlain, amount);
    if (!fits) throw tooLarge(this.names);
  }

  take(amount: number): Promise<boolean> {
    return this.change(scripts.takePlain, amount);
  }

  /** The count, which may be past the largest safe integer. */
  async total(): Promise<number> {
    const count = (await this.connection.call<Bytes | null>('GET', this.names.key)) ?? '0';
    if (!/^-?\d+$/.test(count)) throw await notACounter(this.connection, this.names);
    return Number(count);
  }

  private async change(script: Script, amount: number): Promise<boolean> {
    const { connection, names } = this;
    const reply = await exactlyOnce(connection, names, names.slot, 'briefly', (run) =>
      run(script, [names.key], [amount]),
    );
    if (reply === null) throw new Outdated();
    return Number(reply) === 1;
  }
}

/**
 * A counter with `cache: true` whose record was evicted. It counts as 0 for a reader that may not remove the marker
 * which is left.
 */
export class EvictedCounter extends PlainCounter {
  override total(): Promise<number> {
    return Promise.resolve(0);
  }
}
