import { Renewal } from '../../pacing/renewal';

/**
 * Keeps the chunks of a version that is being read or written from expiring, by calling `renew` now and then. It lapses
 * when its owner makes no progress for `graceMs`, so that a stream which is abandoned keeps nothing for good.
 */
export class Pin {
  private usedAt = performance.now();
  private renewal: Renewal | undefined;

  constructor(
    private readonly renew: () => Promise<unknown>,
    private readonly graceMs: number,
  ) {}

  /** Call it before each step. It notes the progress, and sets the pin if that is new or has lapsed. */
  async keepAlive(): Promise<void> {
    this.usedAt = performance.now();
    if (this.renewal) return;
    this.renewal = new Renewal(this.graceMs / 3, async () => {
      const isAbandoned = performance.now() - this.usedAt > this.graceMs;
      if (isAbandoned) this.drop();
      else await this.renew();
    });
    await this.renew();
  }

  /** Keeps the pin for as long as `step` takes. A slow store is not an abandoned stream. */
  during<Result>(step: Promise<Result>): Promise<Result> {
    this.usedAt = Infinity;
    return step.finally(() => {
      this.usedAt = performance.now();
    });
  }

  /** Stops renewing. */
  drop(): void {
    this.renewal?.stop();
    this.renewal = undefined;
  }
}
