"""A diffusers UNet under accelerate, with gradient accumulation and a saved state."""

import parts
import torch
from accelerate import Accelerator
from diffusers import UNet2DModel


def make_unet():
    return UNet2DModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )


def loss_of(unet, clean):
    noise = torch.randn_like(clean)
    predicted = unet(clean + noise, torch.randint(1000, (len(clean),))).sample
    return torch.nn.functional.mse_loss(predicted, noise)


accelerator = Accelerator(gradient_accumulation_steps=2, cpu=True)
torch.manual_seed(0)
unet = make_unet()
pictures = torch.randn(2 * parts.STEPS * parts.ROWS * accelerator.num_processes, 3, 8, 8)
unet, optimizer, loader = accelerator.prepare(
    unet,
    torch.optim.AdamW(unet.parameters()),
    torch.utils.data.DataLoader(pictures, batch_size=parts.ROWS),
)
losses = []
for index, clean in enumerate(loader):
    with accelerator.accumulate(unet):
        loss = loss_of(unet, clean)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    losses.append(loss.item())
    if index == 3:
        accelerator.save_state("state")
        unet.eval()
        with torch.no_grad():
            loss_of(unet, clean)
        unet.train()
parts.leave_result(losses, lambda: parts.count_flops(lambda: loss_of(make_unet(), clean)))
accelerator.end_training()
