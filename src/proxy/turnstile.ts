import Denque from 'denque';

/** Gives a place back. Only the first call counts. */
export type Leave = () => void;

/** Lets a few in at a time, in the order in which they came. */
export class Turnstile {
  private readonly queue = new Denque<() => void>();

  constructor(private freePlaces: number) {}

  get waiting(): number {
    return this.queue.length;
  }

  async enter(): Promise<Leave> {
    if (this.freePlaces > 0) this.freePlaces--;
    else await new Promise<void>((resolve) => this.queue.push(resolve));
    let hasLeft = false;
    return () => {
      if (!hasLeft) this.letNextIn();
      hasLeft = true;
    };
  }

  private letNextIn(): void {
    const next = this.queue.shift();
    if (next) next();
    else this.freePlaces++;
  }
}
